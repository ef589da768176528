"""Sequential scans of ids, in bounded memory: comparison, summary statistics and checksums."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.formats.labels.row_ids import IdBlocks, RowIds
from lakm_scale.pairing.join_context import JoinContext
from lakm_scale.store.ids import normalize_ids


class IdSummary(NamedTuple):
    """What a scan of integer ids found."""

    row_count: int
    is_row_number: bool  # 0, 1, 2, ...
    is_counter: bool  # likewise, but it may restart at 0, and a column may start at 1 as in R
    is_ascending: bool
    min_id: int
    max_id: int


def read_ids(shards: Sequence[IdBlocks], max_rows: int | None = None) -> Generator[tuple[int, Any]]:
    """Yield the shard index and the normalized ids of each nonempty block, up to `max_rows` rows in all."""
    row_count = 0
    for shard_index, read_blocks in enumerate(shards):
        with closing(read_blocks()) as blocks:
            for block in filter(len, blocks):
                raise_if_cancelled()
                ids = normalize_ids(block if max_rows is None else block[: max_rows - row_count])
                row_count += len(ids)
                yield shard_index, ids
                if row_count == max_rows:
                    return


def get_common_id_type(id_types: set[str]) -> str:
    """Return the Arrow type in which ids are compared. Different types are compared as text, so 7 matches "7"."""
    return next(iter(id_types)) if len(id_types) == 1 else "large_string"


def compare_ids(context: JoinContext, point_ids: RowIds, value_ids: RowIds) -> list[int] | None:
    """Return the row count of each shard of the points if both sides have the same ids in order, and otherwise None."""
    compare = partial(_compare_shards, context.max_rows, point_ids.shards)
    return context.run_tasks(compare, [value_ids.shards], point_ids.is_in_files and value_ids.is_in_files)[0]


def _compare_shards(
    max_rows: int | None, point_shards: Sequence[IdBlocks], value_shards: Sequence[IdBlocks]
) -> list[int] | None:
    shard_lengths = [0] * len(point_shards)
    pending: Any = ()  # ids of the values that have been read but not compared
    with closing(read_ids(point_shards, max_rows)) as points, closing(read_ids(value_shards, max_rows)) as values:
        value_blocks = (ids for _, ids in values)
        for shard_index, ids in points:
            shard_lengths[shard_index] += len(ids)
            while len(ids):
                if not len(pending):
                    pending = next(value_blocks, None)
                if pending is None:
                    return None
                count = min(len(ids), len(pending))
                id_type = get_common_id_type({str(ids.type), str(pending.type)})
                if not ids[:count].cast(id_type).equals(pending[:count].cast(id_type)):
                    return None
                ids = ids[count:]
                pending = pending[count:]
        return None if len(pending) or next(value_blocks, None) is not None else shard_lengths


def summarize_ids(ids: RowIds) -> IdSummary | None:
    """Scan `ids`. Returns None unless there are some and all are integers."""
    summary = None
    previous = -1
    for _, block in read_ids(ids.shards):
        if "int" not in str(block.type):
            return None
        values = block.to_numpy().astype(np.int64)
        if summary is None:
            first = int(values[0])
            summary = IdSummary(
                row_count=0,
                is_row_number=first == 0,
                is_counter=first == 0 or (first == 1 and ids.pandas_index is None),
                is_ascending=True,
                min_id=first,
                max_id=first,
            )
            previous = first - 1
        steps = np.diff(values, prepend=previous)
        summary = IdSummary(
            row_count=summary.row_count + len(values),
            is_row_number=summary.is_row_number and bool((steps == 1).all()),
            is_counter=summary.is_counter and bool(((steps == 1) | (values == 0)).all()),
            is_ascending=summary.is_ascending and bool((steps > 0).all()),
            min_id=min(summary.min_id, int(values.min())),
            max_id=max(summary.max_id, int(values.max())),
        )
        previous = int(values[-1])
    return summary


def estimate_id_bytes(ids: RowIds) -> int:
    """Return the mean size of an id in the first block, or 0 if there is none."""
    with closing(read_ids(ids.shards)) as blocks:
        return next((-(-block.nbytes // len(block)) for _, block in blocks), 0)


def compute_ids_checksum(ids: RowIds) -> int:
    """Return a CRC-32C of `ids`, for the fingerprint of a job whose labels are in memory."""
    checksum = 0
    for _, block in read_ids(ids.shards):
        checksum = crc32c(repr(block.to_pylist()).encode(), checksum)
    return checksum
