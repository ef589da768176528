"""`Dataset`, the partitions that a pass reads, and `BlockIterator`, the blocks of one partition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lakm_scale.dataset.partitions import Block, Partition, ScanOptions
from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.execution.resources import ResourceEstimate, estimate_pass_memory


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows that passes run on: an input, a subset of one, or an in-memory sample. Derive others with `copy.replace`.

    A group is the rows of one predicted cluster. The last entry of the group arrays is for rows with no prediction.
    """

    name: str  # for error messages
    partitions: Sequence[Any]  # of `Partition`; in a sample, of `Block`
    scan_options: ScanOptions | None  # None in a sample, which never leaves this process
    n_rows: int  # including invalid rows
    n_features: int
    dtype: np.dtype  # of the points in the blocks
    group_counts: np.ndarray  # (n_groups + 1,) valid rows of each group
    group_weights: np.ndarray  # (n_groups + 1,) total weight of those rows
    is_weighted: bool
    task_bytes: int = 0  # peak memory of reading one partition
    n_bytes: int = 0  # bytes that a full pass reads

    @property
    def n_groups(self) -> int:
        """The number of predicted clusters."""
        return len(self.group_counts) - 1

    def estimate_pass(self, name: str, state_bytes: int = 0, work_bytes: int = 0) -> ResourceEstimate:
        """Estimate the resources of one `run_pass`.

        Parameters
        ----------
        name : str
            The stage name in the plan.
        state_bytes : int
            The size of one partial result.
        work_bytes : int
            Any other memory that the map function allocates.
        """
        n_tasks = len(self.partitions)
        task_bytes, pending_bytes = estimate_pass_memory(self.task_bytes + work_bytes, state_bytes, n_tasks)
        return ResourceEstimate(
            name, passes=1, n_tasks=n_tasks, task_bytes=task_bytes, pending_result_bytes=pending_bytes
        )


class BlockIterator:
    """The blocks of one partition, as the map function of a pass receives them. Iterate over it once.

    Attributes
    ----------
    first_row : int
        The input row index of the partition's first row; 0 in a sample.
    n_rows : int
        The rows of the partition, including any that the blocks omit.
    bytes_read : int
        The bytes of points read so far.
    """

    def __init__(self, partition: Partition | Block, scan_options: ScanOptions | None) -> None:
        self._partition = partition
        self._scan_options = scan_options
        self.first_row = 0 if isinstance(partition, Block) else partition.first_row
        self.n_rows = len(partition.points) if isinstance(partition, Block) else partition.n_rows
        self.bytes_read = 0

    def __iter__(self) -> Iterator[Block]:
        if isinstance(self._partition, Block):
            yield self._partition
            return
        assert self._scan_options is not None
        for block in self._partition.iter_blocks(self._scan_options, self._count_bytes):
            raise_if_cancelled()
            yield block

    def normalize_block(self, block: Block) -> Block:
        """Apply the normalization that `BlockHandling.normalizes` deferred, if any. The result may have no rows."""
        options = self._scan_options
        if options is None or isinstance(self._partition, Block) or not options.handling.normalizes:
            return block
        return self._partition.normalize_block(block, options)

    def check_finite(self, block: Block) -> None:
        """Run the check that `BlockHandling.checks_finite` deferred, if any: raise `InputError` for NaN or infinity."""
        options = self._scan_options
        if options is not None and options.handling.checks_finite and not isinstance(self._partition, Block):
            self._partition.filter_nonfinite(block, options)

    def _count_bytes(self, n_bytes: int) -> None:
        self.bytes_read += n_bytes
