"""Prepare the search of a dataset's rows: an exact index, or an approximate one that is calibrated on a sample."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import Block, HashWindow
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.candidates.calibration import calibrate_index, count_sample_rows, estimate_speedup
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.limits import MIB

# Takes a partition's first row and row count. Returns a center index for each row, in input order, or -1 for none.
type SeedReader = Callable[[int, int], np.ndarray]

DEFAULT_TARGET_RECALL = 0.97
_MAX_BATCH_BYTES = 48 * MIB  # more rows hardly fill the tiles of the cells better
_BATCH_MEMORY_DIVISOR = 32  # of `memory_limit`
_BATCH_COPIES = 3  # the blocks, their concatenation, and the rows whose seeds were wrong
_SEARCH_BYTES_PER_ROW = 512  # its ranked cells, and its (row, cell) pairs
_MIN_ADVISED_SPEEDUP = 3
_MIN_ADVISED_SECONDS = 20  # of one core


class SearchOptions(NamedTuple):
    """How a pass finds the nearest centers."""

    target_recall: float | None = None  # None for an exact search
    # Must be picklable. By default the seeds are the predictions, if the dataset has a group for each center.
    read_seeds: SeedReader | None = None


class SeededBlock(NamedTuple):
    block: Block
    seeds: np.ndarray | None  # (n_rows,) a guess of each row's center


@dataclass(frozen=True)
class _Seeding:
    """Where the seeds of a pass come from."""

    read_seeds: SeedReader | None
    uses_groups: bool

    def iter_blocks(self, blocks: BlockIterator) -> Iterator[SeededBlock]:
        seeds = None if self.read_seeds is None else self.read_seeds(blocks.first_row, blocks.n_rows)
        for block in blocks:
            group_seeds = block.groups if self.uses_groups else None
            yield SeededBlock(block, group_seeds if seeds is None else seeds[block.positions])


@dataclass(frozen=True)
class DatasetSearch:
    """An index for one dataset. It is sent to workers, so nothing in it depends on the client's CPU."""

    index: CenterIndex
    recall: float | None = None  # measured on sampled rows that calibration did not tune on; None if exact
    seeding: _Seeding = _Seeding(None, False)
    batch_rows: int = 0  # blocks are concatenated up to this size, so that each cell has enough rows

    def iter_batches(self, blocks: BlockIterator) -> Iterator[SeededBlock]:
        """Yield the rows of one partition with their seeds, in batches that suit `index`."""
        pending: list[SeededBlock] = []
        n_pending_rows = 0
        for seeded in self.seeding.iter_blocks(blocks):
            n_rows = len(seeded.block.points)
            if pending and n_pending_rows + n_rows > self.batch_rows:
                yield _pop_batch(pending)
                n_pending_rows = 0
            pending.append(seeded)
            n_pending_rows += n_rows
            if n_pending_rows >= self.batch_rows:
                yield _pop_batch(pending)
                n_pending_rows = 0
        if pending:
            yield _pop_batch(pending)


def is_approximate(dataset: Dataset, n_clusters: int, target_recall: float | None) -> bool:
    """Return whether a search with `target_recall` calibrates an index, or is exact because that is about as fast."""
    if target_recall is None or dataset.scan_options is None:
        return False
    return estimate_speedup(dataset.n_rows, n_clusters, dataset.n_features, target_recall) > 1


def prepare_approximate_search(
    context: JobContext, dataset: Dataset, centers: np.ndarray, options: SearchOptions, n_centers: int = 1
) -> DatasetSearch | None:
    """Calibrate a Euclidean index on a uniform sample of `dataset`. Return None if the search should be exact.

    Parameters
    ----------
    centers : (n_clusters, n_features) float64 array
    options : SearchOptions
    n_centers : int
        The centers that the search will return for each row.
    """
    if options.target_recall is None or not is_approximate(dataset, len(centers), options.target_recall):
        return None
    has_predictions = dataset.n_groups == len(centers) and bool(dataset.group_counts[:-1].any())
    seeding = _Seeding(options.read_seeds, has_predictions)
    with context.profile_phase("calibrate"):
        sample = _draw_sample(context, dataset, seeding, count_sample_rows(dataset.n_rows, options.target_recall))
        if sample is None:
            return None
        points = sample.block.points
        calibration = calibrate_index(centers, points, options.target_recall, n_centers, sample.seeds, context.map)
    if calibration is None:
        return None
    row_bytes = dataset.n_features * dataset.dtype.itemsize + _SEARCH_BYTES_PER_ROW
    return DatasetSearch(calibration.index, calibration.recall, seeding, _get_batch_bytes(context) // row_bytes)


def estimate_batch_bytes(context: JobContext, dataset: Dataset, n_clusters: int, target_recall: float | None) -> int:
    """Return the memory of each task's batch in a search with `target_recall`."""
    return _BATCH_COPIES * _get_batch_bytes(context) if is_approximate(dataset, n_clusters, target_recall) else 0


def advise_approximation(dataset: Dataset, n_clusters: int) -> str | None:
    """Return a sentence for the user, if an exact Euclidean search takes long and an approximate one far less."""
    speedup = estimate_speedup(dataset.n_rows, n_clusters, dataset.n_features, DEFAULT_TARGET_RECALL)
    exact_seconds = dataset.n_rows * COST_MODEL.estimate_scan_ns(n_clusters, dataset.n_features, 4) / 1e9
    if speedup < _MIN_ADVISED_SPEEDUP or exact_seconds < _MIN_ADVISED_SECONDS:
        return None
    return (
        f"assignment='approximate' (--assignment approximate) would label the rows about {speedup:.0f} times as fast, "
        f"with at least {DEFAULT_TARGET_RECALL:.0%} of the labels exact."
    )


def _get_batch_bytes(context: JobContext) -> int:
    """Batches set the order of summation, so their size must not depend on the executor."""
    return min(context.budget.memory_bytes // _BATCH_MEMORY_DIVISOR, _MAX_BATCH_BYTES)


def _pop_batch(pending: list[SeededBlock]) -> SeededBlock:
    """Concatenate the blocks of `pending`, and empty it, which frees them."""
    blocks, seeds = zip(*pending, strict=True)
    pending.clear()
    return SeededBlock(Block._make(map(_concatenate, zip(*blocks, strict=True))), _concatenate(seeds))


def _concatenate(arrays: tuple[np.ndarray | None, ...]) -> np.ndarray | None:
    return arrays[0] if len(arrays) == 1 or arrays[0] is None else np.concatenate(arrays)  # type: ignore[arg-type]


def _draw_sample(context: JobContext, dataset: Dataset, seeding: _Seeding, n_rows: int) -> SeededBlock | None:
    """Return about `n_rows` valid rows in random order, whatever their weights, or None if none was drawn."""
    partitions = [copy.replace(partition, weights=None) for partition in dataset.partitions]
    window = HashWindow(0, np.full(dataset.n_groups + 1, n_rows / dataset.n_rows))
    reduction = Reduction(partial(_collect_sample, seeding), combine_on_client=True)
    collected = run_pass(context, copy.replace(dataset, partitions=partitions), reduction, window=window)
    if not collected:
        return None
    block, seeds = _pop_batch([SeededBlock(*pair) for pair in collected])
    assert block.draws is not None
    order = np.lexsort((block.positions, block.draws))
    return SeededBlock(block.take(order), None if seeds is None else seeds[order])


def _collect_sample(seeding: _Seeding, blocks: BlockIterator) -> list[tuple[Block, np.ndarray | None]]:
    """Return at most one batch, as a plain tuple, which a checkpoint can store."""
    pending = list(seeding.iter_blocks(blocks))
    return [(*_pop_batch(pending),)] if pending else []
