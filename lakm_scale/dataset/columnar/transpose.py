"""The pass that turns rows into columns: histograms of 8-bit values if they fit in memory, and otherwise tiles."""

from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.columnar.layout import ColumnLayout, SplitFunction
from lakm_scale.dataset.columnar.tiles import (
    ROW_INDEX_BYTES,
    WORD_BYTES,
    Allocator,
    ColumnTiles,
    merge_written_tiles,
    write_tiles,
)
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES, BlockHandling
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.jit.compiler import NO_WEIGHTS
from lakm_scale.kernels.statistics.columns import (
    N_BYTE_VALUES,
    RaggedColumns,
    add_rows_to_histograms,
    make_columns_from_histograms,
)
from lakm_scale.limits import MIB

# Larger tiles mean fewer and longer reads; smaller ones stay in the CPU cache.
_MIN_TILE_BYTES = 8 * MIB
_MAX_TILE_BYTES = 128 * MIB
_TARGET_TILE_COUNT = 32
_TILE_COPIES = 2  # a task holds a batch of blocks and the tile that it encodes
_TILE_MEMORY_DIVISOR = 8  # one tile for each thread may use this fraction of the free memory
_RESIDENT_MEMORY_DIVISOR = 2  # and finished tiles this fraction
_MIN_RESIDENT_ROWS_DIVISOR = 3  # if a smaller fraction of the rows fits, the memory is better spent on long columns
_EXTRA_HISTOGRAM_SETS = 4  # for running tasks and merges, besides one pending set for each level of the tree


class ColumnHistograms(NamedTuple):
    """A transposed dataset of 8-bit values, as the total weight of each value in each column."""

    layout: ColumnLayout
    counts: np.ndarray  # (n_slots, n_features, N_BYTE_VALUES) float64

    @property
    def reserved_bytes(self) -> int:
        """The memory that the histograms occupy."""
        return self.counts.nbytes

    def read_columns(self, slots: slice, dims: slice, allocate: Allocator) -> RaggedColumns:
        """See `ColumnTiles.read_columns`. Histograms are small, and never need `allocate`."""
        return make_columns_from_histograms(self.counts[slots, dims].reshape(-1, N_BYTE_VALUES), self.layout.dtype)


class TransposePlan(NamedTuple):
    """The choice between histograms and tiles, and their sizes."""

    histogram_bytes: int  # of one complete set; 0 for tiles
    tile_bytes: int = 0
    row_bytes: int = 0  # in a tile, including the weight and the scale
    rows_in_memory: int = 0  # the tiles of later rows go to scratch space

    @classmethod
    def from_dataset(cls, context: JobContext, dataset: Dataset, layout: ColumnLayout) -> TransposePlan:
        budget = context.task_budget
        n_partitions = len(dataset.partitions)
        histogram_bytes = FLOAT64_BYTES * N_BYTE_VALUES * layout.n_slots * layout.n_features
        # This must not depend on the thread count, because histograms and tiles round the weights differently.
        n_sets = n_partitions.bit_length() + _EXTRA_HISTOGRAM_SETS
        memory_bytes = min(budget.memory_bytes, context.local_budget.memory_bytes)
        if (
            dataset.dtype.itemsize == 1
            and histogram_bytes * n_partitions <= dataset.n_rows * layout.value_bytes
            and n_sets * histogram_bytes + dataset.task_bytes <= memory_bytes
        ):
            return cls(histogram_bytes)

        row_bytes = layout.value_bytes + WORD_BYTES * (layout.is_weighted + layout.is_scaled)
        free_bytes = max(budget.memory_bytes - dataset.task_bytes, 0)
        target_bytes = np.clip(dataset.n_rows * row_bytes // _TARGET_TILE_COUNT, _MIN_TILE_BYTES, _MAX_TILE_BYTES)
        tile_bytes = int(min(target_bytes, free_bytes // _TILE_MEMORY_DIVISOR // budget.n_jobs))
        rows_in_memory = min(free_bytes // _RESIDENT_MEMORY_DIVISOR // row_bytes, dataset.n_rows)
        if not context.executor.shares_memory or rows_in_memory < dataset.n_rows // _MIN_RESIDENT_ROWS_DIVISOR:
            rows_in_memory = 0
        return cls(0, tile_bytes, row_bytes, rows_in_memory)

    def estimate_resources(self, dataset: Dataset, layout: ColumnLayout) -> ResourceEstimate:
        """Estimate the resources of `transpose_dataset` under this plan."""
        if self.histogram_bytes:
            return dataset.estimate_pass("histograms", self.histogram_bytes)
        resident_rows = sum(
            partition.n_rows
            for partition in dataset.partitions
            if partition.first_row + partition.n_rows <= self.rows_in_memory
        )
        spilled_rows = int(dataset.group_counts[:-1].sum() * (1 - resident_rows / dataset.n_rows))
        batched_bytes = dataset.n_rows * (self.row_bytes + ROW_INDEX_BYTES)
        max_tiles = len(dataset.partitions) + 2 * batched_bytes // max(self.tile_bytes, MIB)  # with a margin of 2
        bounds_bytes = max_tiles * WORD_BYTES * (layout.n_slots + 1)
        return dataset.estimate_pass("transpose", 0, _TILE_COPIES * self.tile_bytes)._replace(
            reserved_bytes=self.rows_in_memory * self.row_bytes,
            scratch_bytes=spilled_rows * self.row_bytes,
            extra_scratch_bytes=bounds_bytes if resident_rows < dataset.n_rows else 0,
        )


def transpose_dataset(
    context: JobContext, dataset: Dataset, split_function: SplitFunction | None
) -> ColumnHistograms | ColumnTiles:
    """Transpose the rows that have a prediction and a positive weight, in one pass. See `ColumnLayout`."""
    layout = ColumnLayout.from_dataset(dataset, split_function)
    plan = TransposePlan.from_dataset(context, dataset, layout)
    if plan.histogram_bytes:
        count_values = Reduction(partial(_compute_histograms, layout), state_bytes=plan.histogram_bytes)
        return ColumnHistograms(layout, run_pass(context, dataset, count_values))
    directory = context.make_scratch_directory("columns") if plan.rows_in_memory < dataset.n_rows else ""
    write = Reduction(
        partial(write_tiles, layout, plan.tile_bytes, plan.rows_in_memory, directory),
        merge_written_tiles,
        work_bytes=_TILE_COPIES * plan.tile_bytes,
    )
    with context.memory.reserve(plan.rows_in_memory * plan.row_bytes):
        tiles, slot_sizes = run_pass(context, dataset, write, handling=BlockHandling(normalizes=layout.is_scaled))
    return ColumnTiles(layout, tiles, slot_sizes)


def _compute_histograms(layout: ColumnLayout, blocks: BlockIterator) -> np.ndarray:
    dtype = np.float64 if layout.is_weighted else np.uint32
    counts = np.zeros((layout.n_slots, layout.n_features, N_BYTE_VALUES), dtype)
    for block in layout.iter_grouped_blocks(blocks):
        weights = NO_WEIGHTS if block.weights is None else block.weights
        add_rows_to_histograms(block.points, block.order, block.bounds, weights, counts)
    return counts.astype(np.float64, copy=False)
