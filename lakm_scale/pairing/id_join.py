"""An out-of-core left join of labels or weights to the ids of the points.

Both sides are copied to scratch space in runs and hash-partitioned. Each partition is joined in memory, and the
matches are then gathered in the row order of the points. Every step is a set of tasks of bounded size.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from crc32c import crc32c

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ConcatenatedArray
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.row_ids import IdBlocks, RowIds
from lakm_scale.formats.labels.spooling import SpooledColumn, spool_column
from lakm_scale.io.scratch import ScratchSpace, spill_if_needed
from lakm_scale.pairing.arrow_files import read_arrow_rows, write_arrow_file
from lakm_scale.pairing.id_scans import get_common_id_type, read_ids
from lakm_scale.pairing.join_context import JoinContext

_ROW_OVERHEAD_BYTES = 32  # a row number, a value, and an entry of the hash table
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # the multiplier of Fibonacci hashing
_HASH_BLOCK_ROWS = 2**12  # text ids that are Python objects at once
_SLICES_PER_RUN = 4  # so that a run exceeds its target size by at most a quarter
_MIN_EARLY_CHECK_ROWS = 2**21  # a smaller partition is checked for repeated ids only once it is complete


class JoinResult(NamedTuple):
    values: SpooledColumn  # in the row order of the points, with a null for each row without a match
    shard_lengths: list[int]
    unmatched_count: int


class _Run(NamedTuple):
    """Consecutive ids in an Arrow file."""

    path: str
    row_count: int
    byte_count: int
    id_type: str


class _BucketFile(NamedTuple):
    """An Arrow file whose rows are sorted by bucket."""

    path: str
    bounds: np.ndarray


class _JoinSide(NamedTuple):
    name: str
    files: list[_BucketFile]


class _JoinedRun(NamedTuple):
    """The values for one run of the points, in scratch space."""

    values: Any
    null_mask: Any


def join_by_id(context: JoinContext, point_ids: RowIds, value_ids: RowIds, column: MetadataColumn) -> JoinResult:
    """Reorder `column`, whose rows have `value_ids`, to the rows of the points.

    A missing id matches nothing. Raises `InputError` for a repeated id on either side, or if no id matches.
    """
    directory = context.make_directory()
    point_shards = _spool_ids(context, point_ids, f"{directory}/points", context.max_rows)
    point_runs = list(chain.from_iterable(point_shards))
    value_runs = list(chain.from_iterable(_spool_ids(context, value_ids, f"{directory}/values", None)))
    if not point_runs:
        raise InputError(f"{point_ids.source_name} holds no rows.")
    id_count = sum(run.row_count for run in value_runs)
    if id_count != len(column) or not id_count:
        raise InputError(f"{column.name} has {len(column):,} values and {id_count:,} ids. Give one id for each value.")
    point_example = _describe_first_id(point_runs[0], point_ids)
    value_example = _describe_first_id(value_runs[0], value_ids)

    spool = spool_column(column, ScratchSpace(directory))
    all_runs = point_runs + value_runs
    partition_count = -(-sum(run.byte_count for run in all_runs) // context.partition_bytes)
    partition_run = partial(_partition_run, get_common_id_type({run.id_type for run in all_runs}), partition_count)
    point_files = context.run_tasks(partial(partition_run, None), _number_runs(point_runs))
    value_files = context.run_tasks(partial(partition_run, spool), _number_runs(value_runs))
    _delete_files(all_runs)

    bounds = np.cumsum([0, *(run.row_count for run in point_runs)])
    point_side = _JoinSide(point_ids.source_name, point_files)
    value_side = _JoinSide(value_ids.source_name, value_files)
    join_partition = partial(_join_partition, directory, point_side, value_side, bounds)
    match_files = context.run_tasks(join_partition, range(partition_count))
    _delete_files(point_files + value_files)
    match_count = sum(int(file.bounds[-1]) for file in match_files)
    if not match_count:
        raise InputError(
            f"No id in {value_ids.source_name} matches one in {point_ids.source_name}: {value_example}, and "
            f"{point_example}. Use the same ids on both sides, or give values without ids to pair them by position."
        )

    gathered = context.run_tasks(partial(_gather_run, directory, match_files, bounds), range(len(point_runs)))
    _delete_files(match_files)
    null_mask = ConcatenatedArray([run.null_mask for run in gathered], bounds)
    joined = SpooledColumn([run.values for run in gathered], bounds, spool.values, spool.scratch, null_mask)
    shard_lengths = [sum(run.row_count for run in runs) for runs in point_shards]
    return JoinResult(joined, shard_lengths, int(bounds[-1]) - match_count)


def _describe_first_id(run: _Run, ids: RowIds) -> str:
    return f"{ids.source_name} starts with the id {read_arrow_rows(run.path, 0, 1)['id'][0].as_py()!r}"


def _delete_files(files: Sequence[_Run | _BucketFile]) -> None:
    for file in files:
        Path(file.path).unlink()


def _number_runs(runs: list[_Run]) -> list[tuple[int, _Run]]:
    """Pair each run with the number of its first row."""
    return list(zip(accumulate((run.row_count for run in runs), initial=0), runs, strict=False))


def _spool_ids(context: JoinContext, ids: RowIds, prefix: str, max_rows: int | None) -> list[list[_Run]]:
    """Return the runs of each shard. `max_rows` counts across shards, so with it they are read as one."""
    groups = [ids.shards] if max_rows is not None else [[shard] for shard in ids.shards]
    write = partial(_write_runs, prefix, context.partition_bytes, max_rows)
    return context.run_tasks(write, list(enumerate(groups)), ids.is_in_files)


def _write_runs(prefix: str, run_bytes: int, max_rows: int | None, task: tuple[int, Sequence[IdBlocks]]) -> list[_Run]:
    group_index, shards = task
    runs: list[_Run] = []
    blocks: list[Any] = []
    byte_count = 0

    def flush_blocks() -> None:
        id_type = get_common_id_type({str(block.type) for block in blocks})
        ids = pa.concat_arrays([block.cast(id_type) for block in blocks])
        path = f"{prefix}-{group_index}-{len(runs)}"
        write_arrow_file(Path(path), pa.record_batch({"id": ids}))
        runs.append(_Run(path, len(ids), byte_count, id_type))
        blocks.clear()

    for _, ids in read_ids(shards, max_rows):
        step = max(run_bytes // _SLICES_PER_RUN // (ids.nbytes // len(ids) + _ROW_OVERHEAD_BYTES), 1)
        for start in range(0, len(ids), step):
            blocks.append(ids[start : start + step])
            byte_count += blocks[-1].nbytes + _ROW_OVERHEAD_BYTES * len(blocks[-1])
            if byte_count >= run_bytes:
                flush_blocks()
                byte_count = 0
    if blocks:
        flush_blocks()
    return runs


def _write_buckets(path: str, batch: Any, buckets: np.ndarray, bucket_count: int) -> _BucketFile:
    buckets = buckets.astype(np.min_scalar_type(bucket_count))  # NumPy sorts 16-bit keys by radix
    write_arrow_file(Path(path), batch.take(np.argsort(buckets, kind="stable")))
    return _BucketFile(path, np.cumsum([0, *np.bincount(buckets, minlength=bucket_count)]))


def _read_bucket(files: Sequence[_BucketFile], bucket: int) -> Any:
    nonempty = [file for file in files if file.bounds[bucket] < file.bounds[bucket + 1]] or files[:1]
    return pa.concat_batches([read_arrow_rows(file.path, *file.bounds[bucket : bucket + 2]) for file in nonempty])


def _hash_ids(ids: Any) -> np.ndarray:
    if pa.types.is_integer(ids.type):
        keys = ids.to_numpy().view(np.uint64)
    else:
        text = ids.cast(pa.large_binary())
        starts = range(0, len(text), _HASH_BLOCK_ROWS)
        blocks = (text[start : start + _HASH_BLOCK_ROWS].to_pylist() for start in starts)
        keys = np.fromiter(map(crc32c, chain.from_iterable(blocks)), np.uint64, len(text))
    return (keys * _GOLDEN_RATIO) >> np.uint64(32)


def _partition_run(
    id_type: str, partition_count: int, spool: SpooledColumn | None, task: tuple[int, _Run]
) -> _BucketFile:
    first_row, run = task
    stop = first_row + run.row_count
    ids = read_arrow_rows(run.path, 0, run.row_count)["id"].cast(id_type)
    columns = {"id": ids, "row": np.arange(first_row, stop)}
    if spool is not None:
        values = spool.read_stored(first_row, stop).astype(spool.stored_dtype)
        columns["value"] = pa.array(values, mask=spool.read_null_mask(first_row, stop))
    batch = pa.record_batch(columns)
    if not pa.types.is_integer(ids.type):
        batch = batch.filter(pc.not_equal(ids, ""))
    hashes = _hash_ids(batch["id"]) if partition_count > 1 else np.zeros(len(batch), np.uint64)
    return _write_buckets(f"{run.path}-partitioned", batch, hashes % np.uint64(partition_count), partition_count)


def _read_unique_partition(side: _JoinSide, partition_index: int) -> Any:
    """Repeats of one id share a partition, so a large one is checked whenever it doubles, before it fills memory."""
    batches: list[Any] = []
    row_count = 0
    check_threshold = _MIN_EARLY_CHECK_ROWS
    for file in side.files:
        batches.append(_read_bucket([file], partition_index))
        row_count += len(batches[-1])
        if row_count > check_threshold or file is side.files[-1]:
            batches = [pa.concat_batches(batches)]
            _check_unique(side.name, batches[0])
            check_threshold = 2 * row_count
    return batches[0]


def _check_unique(name: str, batch: Any) -> None:
    first_indexes = pc.index_in(batch["id"], value_set=batch["id"]).to_numpy()
    repeats = np.flatnonzero(first_indexes != np.arange(len(batch)))
    if len(repeats):
        first, second = batch.take([first_indexes[repeats[0]], repeats[0]]).to_pylist()
        raise InputError(
            f"{name}: the id {first['id']!r} is repeated, in rows {first['row']:,} and {second['row']:,} (rows count "
            "from 0). A join by id needs unique ids: remove the repeats, or give values without ids to pair them by "
            "position."
        )


def _join_partition(
    directory: str, point_side: _JoinSide, value_side: _JoinSide, bounds: np.ndarray, partition_index: int
) -> _BucketFile:
    points = _read_unique_partition(point_side, partition_index)
    values = _read_unique_partition(value_side, partition_index)
    indexes = pc.index_in(points["id"], value_set=values["id"])
    rows = points["row"].filter(indexes.is_valid())
    matches = pa.record_batch({"row": rows, "value": values["value"].take(indexes.drop_null())})
    run_indexes = np.searchsorted(bounds, rows.to_numpy(), "right") - 1
    return _write_buckets(f"{directory}/matches-{partition_index}", matches, run_indexes, len(bounds) - 1)


def _gather_run(directory: str, match_files: list[_BucketFile], bounds: np.ndarray, run_index: int) -> _JoinedRun:
    """Write the values and the null mask of one run of the points."""
    matches = _read_bucket(match_files, run_index).drop_null()
    matched_values = matches["value"].to_numpy(zero_copy_only=False)
    rows = matches["row"].to_numpy() - bounds[run_index]
    values = np.zeros(bounds[run_index + 1] - bounds[run_index], matched_values.dtype)
    values[rows] = matched_values
    null_mask = np.ones(len(values), bool)
    null_mask[rows] = False
    return _JoinedRun(
        spill_if_needed(directory, f"joined-{run_index}", values),
        spill_if_needed(directory, f"nulls-{run_index}", null_mask),
    )
