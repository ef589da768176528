"""Draw a stratified Poisson sample of a dataset that is small enough to keep in this process."""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES, Block, HashWindow
from lakm_scale.dataset.passes import run_pass, verify_checksums
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.memory_advice import count_stage_tasks
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.rows.grouping import HASH_RANGE, scatter_rows
from lakm_scale.kernels.rows.nonfinite import find_nonfinite_rows
from lakm_scale.limits import MAX_MAGNITUDE, make_overflow_error

_MIN_TASK_MULTIPLICATIONS = 2**26  # amortizes the overhead of a task
_ROW_OVERHEAD_CENTERS = 8  # reading and accumulating a row costs about as much as comparing it with this many centers
_MIN_TASK_ROWS_PER_CENTER = 4  # keeps a task's result, which has one row for each center, smaller than its input
_MAX_TASKS = 64
_SIZE_MARGIN = 1.25  # a sample may be this much larger than expected; a dataset within that size is read completely
_ROW_METADATA_BYTES = 64  # a sampled row's group, index, weights, rate and priority


@dataclass(frozen=True)
class StratifiedSample:
    """Sampled rows, sorted by priority, so that every prefix is itself a stratified sample.

    A row is included with probability `min(1, level * rate)`. The order is the same for an array and for its store.
    """

    points: np.ndarray  # (n_rows, n_features)
    groups: np.ndarray  # (n_rows,) int32
    row_numbers: np.ndarray  # (n_rows,) int64 input row indices
    user_weights: np.ndarray | None  # (n_rows,) float64 `sample_weight`
    rates: np.ndarray  # (n_rows,) float64: the rate of the row's group times its user weight
    priorities: np.ndarray  # (n_rows,) float64: the row's uniform draw divided by its rate
    level: float  # the priority below which rows are included
    n_groups: int

    def __len__(self) -> int:
        return len(self.points)

    @property
    def is_complete(self) -> bool:
        """Whether the sample contains every row of positive weight."""
        return self.level == np.inf

    @cached_property
    def sampling_weights(self) -> np.ndarray:
        """The (n_rows,) float64 Horvitz-Thompson weights: user weight divided by inclusion probability."""
        return (1 if self.user_weights is None else self.user_weights) / np.minimum(1, self.level * self.rates)

    @property
    def is_subsampled(self) -> np.ndarray:
        """The (n_rows,) mask of the rows whose inclusion probability is below 1."""
        return self.level * self.rates < 1

    @cached_property
    def weights(self) -> np.ndarray | None:
        """`sampling_weights`, or None if all are equal, which lets 8-bit rows be summed as integers."""
        if self.user_weights is None and self.sampling_weights.min() == self.sampling_weights.max():
            return None
        return self.sampling_weights

    @property
    def weight_scale(self) -> float:
        """The factor that turns a sum under `weights` into an estimate for the complete dataset."""
        return float(self.sampling_weights[0]) if self.weights is None else 1.0

    def take_prefix(self, n_rows: int) -> StratifiedSample:
        """Return a sample of at most `n_rows` rows, with weights that again estimate the complete dataset."""
        if n_rows >= len(self):
            return self
        return copy.replace(self.take(slice(n_rows)), level=float(self.priorities[n_rows]))

    def take(self, rows: np.ndarray | slice) -> StratifiedSample:
        """Return the given rows, with their sampling weights unchanged."""
        return copy.replace(
            self,
            points=self.points[rows],
            groups=self.groups[rows],
            row_numbers=self.row_numbers[rows],
            user_weights=None if self.user_weights is None else self.user_weights[rows],
            rates=self.rates[rows],
            priorities=self.priorities[rows],
        )

    def to_dataset(self, n_centers: int = 1) -> Dataset:
        """Return the sample as a `Dataset`, partitioned for passes that compare each row with `n_centers` centers."""
        all_rows = Block(self.points, self.groups, np.arange(len(self), dtype=np.uint32), self.weights)
        return Dataset(
            name="sample",
            partitions=[all_rows.take(rows) for rows in split_into_tasks(self.points, n_centers)],
            scan_options=None,
            n_rows=len(self),
            n_features=self.points.shape[1],
            dtype=self.points.dtype,
            group_counts=self._group_counts,
            group_weights=self._group_weights,
            is_weighted=self.weights is not None,
        )

    @cached_property
    def _group_counts(self) -> np.ndarray:
        return np.bincount(self.groups, minlength=self.n_groups + 1)

    @cached_property
    def _group_weights(self) -> np.ndarray:
        return np.bincount(self.groups, self.weights, minlength=self.n_groups + 1)


class SampleSize(NamedTuple):
    expected_rows: float
    is_complete: bool  # the dataset is not much larger than the sample would be, so every row is taken


def split_into_tasks(points: np.ndarray, n_centers: int) -> list[slice]:
    """Return the row slices of the tasks that compare the (n_rows, n_features) `points` with `n_centers` centers.

    Their number is a power of two. It depends on the work and never on the thread count, so neither do the results.
    """
    multiplications = points.size * (n_centers + _ROW_OVERHEAD_CENTERS)
    max_tasks = min(
        multiplications // _MIN_TASK_MULTIPLICATIONS, len(points) // (_MIN_TASK_ROWS_PER_CENTER * n_centers), _MAX_TASKS
    )
    min_tasks = 2 if multiplications > 2 * _MIN_TASK_MULTIPLICATIONS else 1
    n_tasks = 2 ** (max(max_tasks, min_tasks).bit_length() - 1)
    task_rows = -(-len(points) // n_tasks)
    return [slice(start, start + task_rows) for start in range(0, len(points), task_rows)]


def compute_stratified_rates(dataset: Dataset, n_rows: float, min_group_rows: float) -> np.ndarray:
    """Return the (n_groups + 1,) `HashWindow.rates` that draw about `n_rows`, and `min_group_rows` of each group."""
    group_weights = np.where(dataset.group_weights > 0, dataset.group_weights, np.inf)
    return np.maximum(n_rows / dataset.group_weights.sum(), min_group_rows / group_weights)


def estimate_sample_size(dataset: Dataset, n_rows: int, min_group_rows: int) -> SampleSize:
    """Estimate the size of `draw_sample` with the same arguments."""
    rates = compute_stratified_rates(dataset, n_rows, min_group_rows)
    expected_rows = float(np.minimum(rates * dataset.group_weights, dataset.group_counts).sum())
    return SampleSize(expected_rows, bool(dataset.group_counts.sum() <= _SIZE_MARGIN * expected_rows))


def estimate_window_bytes(dataset: Dataset, n_rows: float) -> int:
    """Estimate the bytes that are read to sample `n_rows` rows."""
    return int(dataset.partitions[0].estimate_read_fraction(min(n_rows / dataset.n_rows, 1)) * dataset.n_bytes)


def estimate_sample_resources(dataset: Dataset, n_rows: int, min_group_rows: int) -> ResourceEstimate:
    """Estimate the resources of `draw_sample` with the same arguments."""
    size = estimate_sample_size(dataset, n_rows, min_group_rows)
    row_bytes = dataset.n_features * dataset.dtype.itemsize + _ROW_METADATA_BYTES
    sample_bytes = int(_SIZE_MARGIN * size.expected_rows) * row_bytes
    return dataset.estimate_pass("sample")._replace(
        passes=0,
        partial_read_bytes=dataset.n_bytes if size.is_complete else estimate_window_bytes(dataset, size.expected_rows),
        reserved_bytes=2 * sample_bytes,  # the blocks, and their sorted copy
        retained_bytes=sample_bytes,
    )


def draw_sample(
    context: JobContext, dataset: Dataset, n_rows: int, min_group_rows: int, rng: np.random.Generator
) -> StratifiedSample:
    """Draw a sample in one partial pass. Its memory stays reserved until the job ends.

    Parameters
    ----------
    n_rows : int
        The expected number of rows, before small groups are oversampled.
    min_group_rows : int
        The minimum expected number of rows of each group.
    rng : numpy.random.Generator
        One integer is drawn from it.
    """
    rates = compute_stratified_rates(dataset, n_rows, min_group_rows)
    level = np.inf if estimate_sample_size(dataset, n_rows, min_group_rows).is_complete else 1.0
    estimate = estimate_sample_resources(dataset, n_rows, min_group_rows)
    # If the memory limit is too low, this raises before anything is read.
    count_stage_tasks(context, estimate)
    context.memory.retain(estimate.retained_bytes)
    with context.profile_phase("sample"):
        window = HashWindow(int(rng.integers(HASH_RANGE)), rates * level)
        collected = run_pass(context, dataset, Reduction(_collect_blocks, combine_on_client=True), window=window)
        blocks = [block for _, block in collected]
        groups = np.concatenate([block.groups for block in blocks])
        row_numbers = np.concatenate([block.positions.astype(np.int64) + first_row for first_row, block in collected])
        weights = np.concatenate([block.weights for block in blocks]) if dataset.is_weighted else None
        row_rates = rates[groups] * (1 if weights is None else weights)
        priorities = np.concatenate([block.draws for block in blocks]) / row_rates
        order = _argsort_priorities(priorities, row_numbers)
        return StratifiedSample(
            points=_gather_points(context, dataset, blocks, order),
            groups=groups[order],
            row_numbers=row_numbers[order],
            user_weights=None if weights is None else weights[order],
            rates=row_rates[order],
            priorities=priorities[order],
            level=level,
            n_groups=dataset.n_groups,
        )


def _collect_blocks(blocks: BlockIterator) -> list[tuple[int, Block]]:
    """Return the first row index and the rows of a partition, as one block, since small arrays are slow to send."""
    collected = list(blocks)
    if len(collected) > 1:
        columns = zip(*collected, strict=True)
        collected = [Block._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in columns)]
    return [(blocks.first_row, block) for block in collected]


def _argsort_priorities(priorities: np.ndarray, row_numbers: np.ndarray) -> np.ndarray:
    """Sort by priority, then by row number. Sorting on two keys is slow, so only the rare ties are sorted that way."""
    order = np.argsort(priorities)
    equals_next = np.diff(priorities[order]) == 0
    tied = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
    tied_rows = order[tied]
    order[tied] = tied_rows[np.lexsort((row_numbers[tied_rows], priorities[tied_rows]))]
    return order


def _gather_points(context: JobContext, dataset: Dataset, blocks: list[Block], order: np.ndarray) -> np.ndarray:
    """Return the concatenated points of `blocks`, permuted by `order`, with one copy."""
    points = np.empty((len(order), dataset.n_features), dataset.dtype)
    destinations = np.empty_like(order)
    destinations[order] = np.arange(len(order))
    block_starts = np.cumsum([len(block.points) for block in blocks[:-1]], dtype=np.int64)
    tasks = list(zip(blocks, np.split(destinations, block_starts), strict=True))
    if not all(context.map(partial(_scatter_block, points), tasks)):
        verify_checksums(context, dataset)  # row ranges are read without checksums, so the cause may be corruption
        raise make_overflow_error(dataset.name)
    return points


def _scatter_block(points: np.ndarray, task: tuple[Block, np.ndarray]) -> bool:
    """Copy a block's rows to their destination indices in `points`. Return whether their squares can be summed."""
    block, destinations = task
    scatter_rows(block.points, destinations, points)
    if len(find_nonfinite_rows(block.points)):
        return False
    return block.points.itemsize < FLOAT64_BYTES or max(block.points.max(), -block.points.min()) <= MAX_MAGNITUDE
