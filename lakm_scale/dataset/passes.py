"""Run a `Reduction` over the blocks of a `Dataset`, and track what a job has already read from it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import Block, BlockHandling, HashWindow, Partition, ScanOptions
from lakm_scale.dataset.read_memory import assume_largest_partitions
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.memory_advice import advise_memory_limits, count_stage_tasks
from lakm_scale.execution.reduction import Reduction

_MAX_PROBE_ROWS = 256  # enough to estimate norms and value ranges, and cheap to send from a worker
_DEFAULT_HANDLING = BlockHandling()


@dataclass
class _ScanState:
    """What one job has read. Inputs are identified by `Partition.get_checksum_key`, which derived datasets inherit."""

    verified_inputs: set[str | None] = field(default_factory=set)
    sampled_inputs: set[str | None] = field(default_factory=set)  # row ranges are read without their checksums
    # By dataset, then by `normalize`. Weak keys let the dataset of a sample be freed.
    probe_rows: WeakKeyDictionary[Dataset, dict[bool, np.ndarray]] = field(default_factory=WeakKeyDictionary)


class _PassResult(NamedTuple):
    value: Any
    bytes_read: int


register_record_types({"pass_result": _PassResult})


def run_pass(
    context: JobContext,
    dataset: Dataset,
    reduction: Reduction[Any, Any],
    *,
    window: HashWindow | None = None,
    handling: BlockHandling = _DEFAULT_HANDLING,
) -> Any:
    """Run one pass over `dataset`, with one task for each partition.

    The first full pass of a job over a store verifies its checksums. A pass over an in-memory sample runs in this
    process, and is neither checkpointed nor counted as a pass.

    Parameters
    ----------
    context : JobContext
        The job.
    dataset : Dataset
        The rows.
    reduction : Reduction
        Its `map_partition` receives the `BlockIterator` of one partition. Its functions must be picklable, and may run
        more than once. Its `work_bytes` excludes the memory of reading, which is `dataset.task_bytes`.
    window : HashWindow, optional
        Read only the rows of this sample.
    handling : BlockHandling
        The preprocessing that `map_partition` does itself.

    Returns
    -------
    The combined result of all partitions, after `reduction.finalize` if there is one.
    """
    is_in_memory = dataset.scan_options is None
    scan_options = None if is_in_memory else get_scan_options(context, dataset).derive_for_pass(window, handling)
    scan = copy.replace(
        reduction,
        map_partition=partial(_scan_partition, reduction.map_partition, scan_options),
        combine=partial(_combine_results, reduction.combine),
        finalize=None if reduction.finalize is None else partial(_finalize_result, reduction.finalize),
        work_bytes=dataset.task_bytes + reduction.work_bytes,
        is_local=is_in_memory,
        is_checkpointed=not is_in_memory,
    )
    row_counts = None if is_in_memory else [partition.n_rows for partition in dataset.partitions]
    with advise_pass_memory(context, dataset, reduction.state_bytes, reduction.work_bytes):
        result = context.run(scan, dataset.partitions, row_counts)
    if scan_options is not None:
        context.profiler.record_read(result.bytes_read, is_full_pass=window is None)
        if scan_options.verify_checksums:
            _record_checksum_status(context, dataset.partitions[0], window)
    return result.value


def advise_pass_memory(
    context: JobContext, dataset: Dataset, state_bytes: int = 0, work_bytes: int = 0
) -> AbstractContextManager[None]:
    """Make a `MemoryLimitError` in the block name a limit that suffices for a pass, whose partitions grow with it."""

    def check_pass(trial_context: JobContext) -> None:
        stage = assume_largest_partitions(dataset).estimate_pass("pass", state_bytes, work_bytes)
        count_stage_tasks(trial_context, stage._replace(is_local=dataset.scan_options is None))

    return advise_memory_limits(context, check_pass)


def get_scan_options(context: JobContext, dataset: Dataset) -> ScanOptions:
    """Return `dataset.scan_options`, with `verify_checksums=False` once this job has verified the input."""
    assert dataset.scan_options is not None
    if dataset.partitions[0].get_checksum_key() in context.get_state(_ScanState).verified_inputs:
        return copy.replace(dataset.scan_options, verify_checksums=False)
    return dataset.scan_options


def verify_checksums(context: JobContext, dataset: Dataset) -> None:
    """Run a full pass if this job has sampled the store of `dataset` but has not verified its checksums.

    Raises `StoreError` if a chunk is corrupt.
    """
    if dataset.scan_options is None:
        return
    state = context.get_state(_ScanState)
    if dataset.partitions[0].get_checksum_key() in state.sampled_inputs - state.verified_inputs:
        with context.profile_phase("verify"):
            run_pass(context, dataset, Reduction(_count_blocks))


def read_probe_rows(context: JobContext, dataset: Dataset, *, normalize: bool = True) -> np.ndarray:
    """Return a few rows of the first block of `dataset`, for tuning a kernel. No result may depend on them.

    They are read once for each job and dataset.

    Parameters
    ----------
    normalize : bool
        If False, the rows are returned as stored, even if the dataset normalizes its rows.

    Returns
    -------
    An (n_rows, n_features) array of at most 256 rows, which is empty if the first partition has no valid row.
    """
    cached_rows = context.get_state(_ScanState).probe_rows.setdefault(dataset, {})
    if normalize not in cached_rows:
        if dataset.scan_options is None:
            cached_rows[normalize] = _read_first_rows(dataset.n_features, None, dataset.partitions[0])
        else:
            handling = BlockHandling(normalizes=not normalize)
            scan_options = get_scan_options(context, dataset).derive_for_pass(None, handling)
            read_rows = partial(_read_first_rows, dataset.n_features, scan_options)
            cached_rows[normalize] = context.run(Reduction(read_rows), [dataset.partitions[0]])
    return cached_rows[normalize]


def _record_checksum_status(context: JobContext, partition: Partition, window: HashWindow | None) -> None:
    state = context.get_state(_ScanState)
    is_complete = window is None and not partition.is_sampled
    (state.verified_inputs if is_complete else state.sampled_inputs).add(partition.get_checksum_key())


def _scan_partition(
    map_blocks: Callable[[BlockIterator], Any], scan_options: ScanOptions | None, partition: Partition | Block
) -> _PassResult:
    blocks = BlockIterator(partition, scan_options)
    value = map_blocks(blocks)
    return _PassResult(value, blocks.bytes_read)


def _combine_results(combine: Callable[[Any, Any], Any], left: _PassResult, right: _PassResult) -> _PassResult:
    return _PassResult(combine(left.value, right.value), left.bytes_read + right.bytes_read)


def _finalize_result(finalize: Callable[[Any], Any], result: _PassResult) -> _PassResult:
    return _PassResult(finalize(result.value), result.bytes_read)


def _read_first_rows(n_features: int, scan_options: ScanOptions | None, partition: Partition | Block) -> np.ndarray:
    block = next(iter(BlockIterator(partition, scan_options)), None)
    if block is None:
        return np.empty((0, n_features))
    stride = -(-len(block.points) // _MAX_PROBE_ROWS)
    return block.points[::stride].copy()


def _count_blocks(blocks: BlockIterator) -> int:
    return sum(1 for _ in blocks)
