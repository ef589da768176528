"""Open files and in-memory objects as readers of points."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import (
    ArrayReader,
    ArrayStream,
    ArrayStreamReader,
    SliceReader,
    stream_if_scratch_copy,
    stream_masked_array,
)
from lakm_scale.formats.binary.fixed_records import FixedSizeRecords
from lakm_scale.formats.discovery.listing import FileListing, is_path_input, list_point_files
from lakm_scale.formats.discovery.shard_files import ShardFile, iter_shard_files
from lakm_scale.formats.discovery.shard_order import check_shard_order, find_mismatched_shard
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.reader import Reader, ReadOptions
from lakm_scale.formats.registry import detect_object_format, list_format_specific_options
from lakm_scale.formats.row_views import flatten_rows
from lakm_scale.formats.tabular.table import MatrixTable, Table
from lakm_scale.formats.tabular.table_reader import TableReader
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.locations import MAX_CONCURRENT_REQUESTS
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.io.scratch import ScratchSpace


class _ShardPair(NamedTuple):
    points: ShardFile
    metadata: ShardFile | None = None


def open_readers(source: Any, options: ReadOptions, scratch_dir: str | os.PathLike[str] | None = None) -> list[Reader]:
    """Return a reader for each shard of `source`, which is a path, a list of paths or an in-memory object.

    A caller that also needs the list of files calls `list_point_files` once, and then `open_file_readers`.
    """
    if is_path_input(source):
        return open_file_readers(list_point_files(source, options), options, scratch_dir)
    return [open_object_reader(source, options, scratch_dir)]


def open_object_reader(source: Any, options: ReadOptions, scratch_dir: str | os.PathLike[str] | None = None) -> Reader:
    """Return the reader of an object of shape (n_samples, n_features). A query may be copied under `scratch_dir`."""
    file_options = [*list_format_specific_options(), "format", "member", "metadata"]
    _reject_options(options, file_options, "X, which is not a file")
    return _make_reader(open_object(source, "X", OpenRequest(options, scratch_dir=scratch_dir)), "X", options)


def open_file_readers(
    listing: FileListing, options: ReadOptions, scratch_dir: str | os.PathLike[str] | None = None
) -> list[Reader]:
    """Return a reader for each shard in `listing`, in order, without listing any directory again.

    Parameters
    ----------
    listing : the result of `list_point_files`.
    options : the read options. Shards after the first `max_rows` rows are not opened.
    scratch_dir : the parent directory of extracted and decompressed copies, which exist as long as the readers.
        The default is the system's temporary directory.

    Returns
    -------
    Readers that agree in their feature count and dtype, and in having labels and ids.
    """
    shards: list[Reader | InputFile] = []  # an empty table keeps its index, which pairs it with a file of labels
    first_reader = None  # of the first shard with rows, which determines the roles of the columns
    shard_pairs = _iter_shard_pairs(listing, options, ScratchSpace(scratch_dir))
    is_concurrent = options.max_rows is None and any(file.storage.has_high_latency for file, _ in listing.matches)

    def open_shard(pair: _ShardPair) -> Reader | InputFile:
        shard, metadata_shard = pair
        first_table = first_reader.table if isinstance(first_reader, TableReader) else None
        request = OpenRequest(options, member=shard.member, first_table=first_table)
        rows = open_file(shard.file, shard.file_format, request)
        if metadata_shard is not None:
            rows = _annotate_rows(rows, shard.file.name, metadata_shard, options)
        if isinstance(rows, Table) and rows.is_empty:
            return shard.file
        reader = _make_reader(rows, shard.file.name, options, first_reader)
        reader.is_order_ambiguous = shard.file.is_order_ambiguous
        reader.source_file = shard.file
        return reader

    def open_shards() -> Iterator[Reader | InputFile]:
        for pair in shard_pairs:
            yield open_shard(pair)
            if is_concurrent and first_reader is not None:  # the other shards depend only on the first
                yield from map_in_threads(open_shard, shard_pairs, MAX_CONCURRENT_REQUESTS)

    for reader in open_shards():
        shards.append(reader)
        if isinstance(reader, InputFile):
            continue
        first_reader = first_reader or reader
        _check_same_schema(reader, first_reader)
        if options.max_rows is not None and reader.n_rows is not None:
            if reader.n_rows == options.max_rows:
                break
            options = replace(options, max_rows=options.max_rows - reader.n_rows)
    if first_reader is None:
        raise InputError(f"{shards[0].name} holds no rows.")
    tables = [shard.table for shard in shards if isinstance(shard, TableReader)]
    if any(table.has_text_partition for table in tables):  # a column has one type, as for month=01 and month=10
        for table in tables:
            table.use_text_partitions()
    return [_make_empty_reader(first_reader, shard) if isinstance(shard, InputFile) else shard for shard in shards]


def _iter_shard_pairs(listing: FileListing, options: ReadOptions, scratch: ScratchSpace) -> Iterator[_ShardPair]:
    """Return each shard with its file of `metadata`, if that option is set."""
    shards = iter_shard_files(listing.matches, options, scratch)
    if not listing.metadata_matches:
        return map(_ShardPair, shards)
    point_shards = list(shards)
    metadata_shards = list(iter_shard_files(listing.metadata_matches, options.get_metadata_options(), scratch))
    point_files = [shard.file for shard in point_shards]
    metadata_files = [shard.file for shard in metadata_shards]
    remedy = "Give one file of metadata (--metadata) for each shard, with the same number in its name."
    if len(point_files) != len(metadata_files):
        raise InputError(f"There are {len(point_files):,} shards, but {len(metadata_files):,} metadata files. {remedy}")
    if (index := find_mismatched_shard(point_files, metadata_files)) is not None:
        raise InputError(f"{point_files[index].name} would be paired with {metadata_files[index].name}. {remedy}")
    check_shard_order(point_files, metadata_files, "metadata")
    return map(_ShardPair, point_shards, metadata_shards, strict=True)


def _annotate_rows(rows: Rows, name: str, metadata_shard: ShardFile, options: ReadOptions) -> Table:
    from lakm_scale.formats.tabular.annotated_matrix import AnnotatedMatrix  # imports pyarrow
    from lakm_scale.formats.tabular.arrow_tables import ArrowTable

    if isinstance(rows, Table):
        raise InputError(f"metadata (--metadata) applies to arrays, but {name} has columns of its own. Leave it out.")
    table = open_file(metadata_shard.file, metadata_shard.file_format, OpenRequest(options.get_metadata_options()))
    if not isinstance(table, ArrowTable):
        raise InputError(
            f"metadata (--metadata) must be Parquet, Arrow or JSON Lines, but {metadata_shard.file.name} is "
            f"{metadata_shard.file_format.name}. Write it again in one of those."
        )
    return AnnotatedMatrix(flatten_rows(rows), table, name, options.max_rows)


def open_file(file: InputFile, file_format: FileFormat, request: OpenRequest) -> Rows:
    """Check that the options of `request` apply to `file_format`, and open `file`."""
    if request.member is not None and not file_format.has_members:
        raise InputError(f"member (--member) does not apply to {file.name}, which has no members. Leave it out.")
    inapplicable_options = [name for name in list_format_specific_options() if name not in file_format.options]
    _reject_options(request.options, inapplicable_options, f"{file.name}, whose format is {file_format.name}")
    rows = file_format.open(file, request)
    return rows if isinstance(rows, Table) else stream_if_scratch_copy(rows, file)


def open_object(source: Any, name: str, request: OpenRequest) -> Rows:
    """Open an in-memory object. `name` identifies it in messages."""
    return detect_object_format(source).open(source, name, request)


def _reject_options(options: ReadOptions, option_names: Iterable[str], subject: str) -> None:
    for name in option_names:
        if getattr(options, name) is not None:
            raise InputError(f"{name} (--{name.replace('_', '-')}) does not apply to {subject}. Leave it out.")


def _make_reader(rows: Rows, name: str, options: ReadOptions, first_reader: Reader | None = None) -> Reader:
    if not isinstance(rows, Table):
        rows = flatten_rows(rows)
    if options.selects_columns and not isinstance(rows, Table):
        is_masked = isinstance(rows, np.ma.MaskedArray) and np.ma.is_masked(rows)
        rows = MatrixTable(stream_masked_array(rows, name) if is_masked else rows, name)
    if isinstance(rows, Table):
        return TableReader(rows, options, first_reader if isinstance(first_reader, TableReader) else None)
    if isinstance(rows, ArrayStream):
        return ArrayStreamReader(rows, name, options)
    reader_class = SliceReader if isinstance(rows, FixedSizeRecords) else ArrayReader
    return reader_class(rows, name, options.max_rows, options.dtype)


def _make_empty_reader(first_reader: Reader, file: InputFile) -> Reader:
    reader = first_reader.make_empty_reader(file.name)
    reader.is_order_ambiguous = file.is_order_ambiguous
    return reader


def _check_same_schema(reader: Reader, first_reader: Reader) -> None:
    schema = _format_schema(reader)
    expected = _format_schema(first_reader)
    if schema != expected:
        raise InputError(
            f"{reader.name} has {schema}, but {first_reader.name} has {expected}. All shards must agree; "
            "dtype (--dtype) casts them to one type."
        )


def _format_schema(reader: Reader) -> str:
    labels = ", labels" if reader.has_labels else ""
    ids = ", ids" if reader.has_ids else ""
    return f"{reader.n_features:,} {reader.dtype} features{labels}{ids}"
