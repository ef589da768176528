"""Each row's cost and label, saved in scratch space, so that queries about them need no more passes over the points."""

import copy
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES, Block, Partition, RawBlock, ScanOptions
from lakm_scale.dataset.quantiles import estimate_quantile_resources
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.execution.checkpoint.journal import discard_task_files, register_task_file
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.io.memory_map import FileArray
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.rows.scatter import scatter_costs
from lakm_scale.limits import make_overflow_error

_COST_SAMPLE_ROWS = 2**18  # enough to bracket a quantile to within about 1% of the rows
_COST_SAMPLE_ROW_BYTES = 64  # a sampled cost and weight, with the other arrays of a `StratifiedSample`
_MAX_COST = 1e290  # an overflow must neither be mistaken for a skipped row nor make sums infinite


@dataclass(frozen=True, kw_only=True)
class _RowCostPartition(Partition):
    """One partition, in input order. Its blocks have the cost as their only feature, and the label as their group."""

    costs: FileArray
    labels: FileArray

    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        costs = self.costs[:]
        labels = self.labels[:]
        block_rows = scan_options.chunking.max_block_rows
        for start in range(0, self.n_rows, block_rows):
            stop = min(start + block_rows, self.n_rows)
            yield costs[start:stop], np.arange(start, stop, dtype=np.uint32), labels[start:stop].astype(np.int32)


class RowCostEntry(NamedTuple):
    """The result of one task: the files of its partition, and their summary."""

    costs: FileArray  # (n_rows, 1) float64; NaN for a skipped row
    labels: FileArray  # (n_rows,)
    n_valid: int
    total_weight: float
    sampled_costs: np.ndarray  # of evenly spaced valid rows
    sampled_weights: np.ndarray  # of the same rows


class RowCostTable(NamedTuple):
    """Created before a pass, whose tasks each fill a `RowCostWriter`. `to_dataset` then combines their entries."""

    name: str  # of the input, for error messages
    directory: str
    label_dtype: np.dtype
    sample_stride: int  # rows between consecutive sampled costs

    @classmethod
    def create(cls, context: JobContext, dataset: Dataset, n_labels: int) -> RowCostTable:
        """Create an empty table in scratch space for the rows of `dataset`, with labels in `range(n_labels)`."""
        return cls(
            name=dataset.name,
            directory=context.make_scratch_directory("row-costs"),
            label_dtype=np.min_scalar_type(n_labels - 1),
            sample_stride=-(-dataset.n_rows // _COST_SAMPLE_ROWS),
        )

    def to_dataset(self, dataset: Dataset, entries: list[RowCostEntry]) -> tuple[Dataset, StratifiedSample]:
        """Return the costs as a dataset with one feature, and a sample of them for `find_group_thresholds`.

        Parameters
        ----------
        dataset : Dataset
            The dataset of the pass.
        entries : list of RowCostEntry
            One for each of its partitions, in order.
        """
        assert dataset.scan_options is not None
        partitions = [
            _RowCostPartition(
                **partition.get_row_range_fields(), weights=partition.weights, costs=entry.costs, labels=entry.labels
            )
            for partition, entry in zip(dataset.partitions, entries, strict=True)
        ]
        n_valid = sum(entry.n_valid for entry in entries)
        scan_options = ScanOptions(
            dataset.scan_options.group_of_code,
            check_finite=n_valid < dataset.n_rows,
            skip_invalid=True,
            verify_checksums=False,
        )
        cost_dataset = copy.replace(
            dataset,
            partitions=partitions,
            scan_options=scan_options,
            n_features=1,
            dtype=np.dtype(np.float64),
            group_counts=np.array([n_valid], np.float64),
            group_weights=np.array([sum(entry.total_weight for entry in entries)], np.float64),
        )
        return cost_dataset, self._combine_samples(entries, dataset.is_weighted)

    def discard(self) -> None:
        """Delete the table's files."""
        discard_task_files(Path(self.directory))

    def _combine_samples(self, entries: list[RowCostEntry], is_weighted: bool) -> StratifiedSample:
        costs = np.concatenate([entry.sampled_costs for entry in entries])
        zeros = np.zeros(len(costs), np.int32)
        rates = np.full(len(costs), 1 / self.sample_stride)
        return StratifiedSample(
            points=costs[:, None],
            groups=zeros,
            row_numbers=zeros,
            user_weights=np.concatenate([entry.sampled_weights for entry in entries]) if is_weighted else None,
            rates=rates,
            priorities=rates,
            level=np.inf if self.sample_stride == 1 else 1.0,
            n_groups=0,
        )


def estimate_row_cost_resources(
    context: JobContext, dataset: Dataset, n_labels: int, n_extra_tables: int
) -> ResourceEstimate:
    """Estimate the resources of querying one `RowCostTable`, and up to `n_extra_tables` later ones.

    Each table is scanned to find a threshold and to sum the costs around it. One last scan writes the labels.
    """
    table_bytes = dataset.n_rows * (FLOAT64_BYTES + np.min_scalar_type(n_labels - 1).itemsize)
    scan_bytes = FLOAT64_BYTES * dataset.n_rows
    n_sampled = min(dataset.n_rows, _COST_SAMPLE_ROWS)
    quantile_estimate = estimate_quantile_resources(context, dataset, 1, n_sampled)
    threshold_scans = int(n_sampled < dataset.n_rows)  # a complete sample gives the threshold without a scan
    min_scans = threshold_scans + 2
    max_scans = (1 + n_extra_tables) * (1 + threshold_scans * (1 + quantile_estimate.extra_passes)) + 1
    return quantile_estimate._replace(
        name="outliers",
        passes=0,
        extra_passes=0,
        partial_read_bytes=min_scans * scan_bytes,
        extra_partial_read_bytes=(max_scans - min_scans) * scan_bytes,
        scratch_bytes=table_bytes,
        extra_scratch_bytes=table_bytes if n_extra_tables else 0,
        buffer_bytes=quantile_estimate.buffer_bytes + _COST_SAMPLE_ROW_BYTES * n_sampled,
    )


class RowCostWriter:
    """Collects the costs and labels of the partition that `blocks` reads, in any order."""

    def __init__(self, cost_table: RowCostTable, blocks: BlockIterator) -> None:
        self._table = cost_table
        self._costs = np.full(blocks.n_rows, np.nan)
        self._labels = np.zeros(blocks.n_rows, cost_table.label_dtype)
        self._weights: np.ndarray | None = None
        self._n_valid = 0

    def add(self, block: Block, labels: np.ndarray, costs: np.ndarray) -> None:
        """Record the (n_rows,) int32 `labels` and float64 `costs` of `block`. Raises `InputError` on overflow."""
        max_cost = scatter_costs(
            as_kernel_input(block.positions), as_kernel_input(labels), as_kernel_input(costs), self._labels, self._costs
        )
        if max_cost > _MAX_COST:
            raise make_overflow_error(self._table.name)
        self._n_valid += len(labels)
        if block.weights is not None:
            if self._weights is None:
                self._weights = np.zeros(len(self._costs))
            self._weights[block.positions] = block.weights

    def finish(self) -> RowCostEntry:
        """Write the partition's files, and return their entry."""
        stride = self._table.sample_stride
        if self._weights is None:
            valid_costs = self._costs if self._n_valid == len(self._costs) else self._costs[~np.isnan(self._costs)]
            sampled_costs = valid_costs[::stride].copy()  # a view would keep every cost in memory
            sampled_weights = np.ones(len(sampled_costs))
        else:
            sampled_rows = np.flatnonzero(self._weights)[::stride]
            sampled_costs = self._costs[sampled_rows]
            sampled_weights = self._weights[sampled_rows]
        return RowCostEntry(
            costs=self._write_array(self._costs[:, None]),
            labels=self._write_array(self._labels),
            n_valid=self._n_valid,
            total_weight=self._n_valid if self._weights is None else float(self._weights.sum()),
            sampled_costs=sampled_costs,
            sampled_weights=sampled_weights,
        )

    def _write_array(self, values: np.ndarray) -> FileArray:
        path = f"{self._table.directory}/{uuid.uuid4().hex}"  # unique, because a task can run twice
        with open(path, "wb") as file:
            file.write(values.data)
        register_task_file(path, crc32c(values.data))
        return FileArray(path, 0, values.shape, values.dtype)
