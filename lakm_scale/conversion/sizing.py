"""Select the row count of a segment, and estimate the memory and disk space of a conversion."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lakm_scale.chunking import get_chunking
from lakm_scale.execution.resources import check_disk_space
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.reader import Reader
from lakm_scale.formats.tabular.table_reader import TableReader
from lakm_scale.io.locations import Location, get_disk_space, list_file_sizes
from lakm_scale.limits import MAX_PARTITION_ROWS, ResourceBudget
from lakm_scale.pairing.keys import count_total_rows

POSITION_BYTES = 4  # a store keeps the input position of each row as a uint32
SEGMENT_INDEX_BYTES_PER_ROW = 24  # while a segment is written: the label of a row, its code and two sort orders
_ID_BYTES = 8  # an integer id, or the offset of a text id
_SEGMENTS_PER_BUDGET = 8  # that fit in memory at once, so that reading, sorting and writing overlap
_MIN_TEXT_BYTES = 100  # reserved for a label or id that a reader supplies, which may be text
_TEXT_COPY_COUNT = 3  # text is held in blocks, concatenated, and normalized
_SHORT_LABEL_BYTES = 32  # about what a segment reserves for any label
_TEXT_SAMPLE_ROWS = 1024
_TEXT_SAMPLE_SHARDS = 8


def select_segment_rows(n_rows: int | None, row_bytes: int, budget: ResourceBudget) -> int:
    """Return the row count of one segment of a store, or of one partition of an array.

    Parameters
    ----------
    n_rows : int or None
        The row count of the input, if known. A small input gets smaller segments, so that it still occupies every core.
    row_bytes : int
    budget : ResourceBudget
    """
    chunking = get_chunking()
    rows_in_budget = budget.memory_bytes // _SEGMENTS_PER_BUDGET // (row_bytes + SEGMENT_INDEX_BYTES_PER_ROW)
    segment_rows = min(chunking.segment_bytes // row_bytes, rows_in_budget, MAX_PARTITION_ROWS)
    if n_rows is not None:
        rows_for_parallelism = max(-(-n_rows // chunking.min_segment_count), chunking.chunk_bytes // row_bytes)
        segment_rows = min(segment_rows, rows_for_parallelism, n_rows)
    return max(segment_rows, 1)


def select_batch_rows(readers: Sequence[Reader], row_bytes: int, max_rows: int | None, budget: ResourceBudget) -> int:
    """Return the row count of each segment but the last of a shard. `row_bytes` is from `estimate_row_bytes`."""
    expected_rows = count_total_rows(readers) or max_rows
    segment_rows = select_segment_rows(expected_rows, row_bytes, budget)
    if expected_rows is not None:
        return segment_rows
    # An input of unknown length may be short, and no reading overlaps the writing of the last segment.
    return max(min(segment_rows, get_chunking().segment_bytes // 2 // row_bytes), 1)


def check_space_for_segments(readers: Sequence[Reader], max_rows: int | None, directory: Location, option: str) -> None:
    """Refuse a conversion whose segments, less those already in `directory`, exceed the free space of its disk.

    It counts only the shards of known length. `option` names the parameter that selects another disk.
    """
    if get_disk_space(directory) is None:
        return
    first = readers[0]
    row_count = sum(reader.n_rows or 0 for reader in readers)
    row_bytes = first.n_features * first.dtype.itemsize + POSITION_BYTES + _ID_BYTES * first.has_ids
    remaining_bytes = min(row_count, max_rows or row_count) * row_bytes - sum(list_file_sizes(directory).values())
    check_disk_space([(directory.parent, max(remaining_bytes, 0), option)])


def estimate_row_bytes(readers: Sequence[Reader], label_column: MetadataColumn | None) -> int:
    """Estimate the memory of one row during conversion, with its id and label, which may be text of any length."""
    first = readers[0]
    supplied_column_count = (first.has_labels and label_column is None) + first.has_ids
    shard_indexes = np.unique(np.linspace(0, len(readers) - 1, _TEXT_SAMPLE_SHARDS).astype(int))
    sampled_bytes = max(_sample_reader_text(readers[index]) for index in shard_indexes)
    sampled_bytes += _sample_column_text(label_column)
    text_bytes = max(supplied_column_count * _MIN_TEXT_BYTES, _TEXT_COPY_COUNT * sampled_bytes)
    return first.n_features * first.dtype.itemsize + text_bytes


def _sample_reader_text(reader: Reader) -> int:
    """Return the mean size of the id and label among the first rows of a shard."""
    if not isinstance(reader, TableReader):
        return int(getattr(reader, "text_bytes", 0))
    columns = [index for index in (reader.roles.label, reader.roles.id) if index is not None]
    table: Any = reader.table
    if columns and hasattr(table, "read_head"):  # an Arrow table
        return sum(map(_compute_mean_bytes, table.read_head(columns, _TEXT_SAMPLE_ROWS)))
    rows = table.dialect.sample_rows if hasattr(table, "dialect") else []  # only the first shard of text keeps any
    return sum(len(row[index].encode()) for row in rows for index in columns) // max(len(rows), 1)


def _sample_column_text(column: MetadataColumn | None) -> int:
    """The result depends only on the values: labels are recoded for a cluster, and its segments must equal threads'."""
    if column is None or not len(column):
        return 0
    row_count = min(len(column), _TEXT_SAMPLE_ROWS)
    encoded = column.read_encoded(0, row_count)
    if encoded.values.dtype.kind != "U":
        return 0
    label_sizes = [len(value.encode()) for value in encoded.values.tolist()]
    mean_bytes = int(np.dot(label_sizes, encoded.counts[:-1])) // row_count
    return mean_bytes if mean_bytes > _SHORT_LABEL_BYTES else 0


def _compute_mean_bytes(arrow_array: Any) -> int:
    if not len(arrow_array):
        return 0
    if hasattr(arrow_array, "dictionary"):  # readers decode it
        return _compute_mean_bytes(arrow_array.dictionary)
    return int(arrow_array.nbytes // len(arrow_array))
