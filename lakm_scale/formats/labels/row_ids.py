"""The ids of points, labels or weights, read lazily in blocks."""

import copy
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from lakm_scale.dask_compat import compute_delayed_groups
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table import ColumnRoles, Table

type IdBlocks = Callable[[], Generator[Any]]  # yields 1-D NumPy or Arrow arrays, in row order
ID_BLOCK_ROWS = 2**14  # bounds the memory of a block of long text ids


@dataclass(frozen=True, eq=False)
class RowIds:
    """One id for each row.

    Attributes
    ----------
    source_name : identifies the input in messages.
    column_name : the name of the id column; None for an unnamed index.
    shards : for each shard, a function that reads its ids.
    is_in_files : whether the ids are in files, so that a worker can read them.
    pandas_index : the pandas or Dask index that contains the ids, if any.
    """

    source_name: str
    column_name: str | None
    shards: Sequence[IdBlocks]
    is_in_files: bool = True
    pandas_index: Any = None


def read_table_ids(table: Table, column_index: int, options: ReadOptions) -> Generator[Any]:
    """Yield the column `column_index` of `table` in blocks, without parsing any other column."""
    table = copy.copy(table)  # a table records the state of its last read
    with closing(table.iter_blocks(ColumnRoles((), None, column_index), options, 1)) as batches:
        for batch in batches:
            if len(batch.ids):
                yield table.convert_ids(batch.ids)


def is_frame_or_series(source: Any) -> bool:
    """Return whether `source` is a pandas or Dask DataFrame or Series."""
    return hasattr(source, "loc") and hasattr(source, "index") and hasattr(source, "to_csv")


def get_index_ids(source: Any, source_name: str) -> RowIds | None:
    """Return the index of a pandas or Dask object, or None if `source` has no index that identifies its rows."""
    if not is_frame_or_series(source):
        return None
    index = source.index
    is_lazy = hasattr(source, "npartitions")
    if is_lazy and index.name is None and index.dtype.kind in "iu" and not source.known_divisions:
        return None  # the index restarts at 0 in each partition
    column_name = None if index.name is None else str(index.name)
    return RowIds(source_name, column_name, [partial(_read_index, index)], is_in_files=False, pandas_index=index)


def iter_partitions(source: Any) -> Generator[Any]:
    """Yield the partitions of a Dask frame, series or index, or a pandas object itself."""
    if hasattr(source, "npartitions"):
        yield from compute_delayed_groups([partition] for partition in source.to_delayed())
    else:
        yield source


def _read_index(index: Any) -> Generator[Any]:
    import pyarrow as pa

    for partition in iter_partitions(index):
        for start in range(0, len(partition), ID_BLOCK_ROWS):
            block = partition[start : start + ID_BLOCK_ROWS].to_series()
            try:
                ids = pa.array(block.map(str) if partition.nlevels > 1 else block)
            except pa.ArrowException, TypeError, OverflowError:  # mixed types
                ids = pa.array(block.astype(str))
            yield ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids
