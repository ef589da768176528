"""Combine files of any format into one column of labels or weights."""

import os
import re
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ConcatenatedArray
from lakm_scale.formats.discovery.listing import FileListing
from lakm_scale.formats.discovery.shard_order import ShardName
from lakm_scale.formats.labels.column import ColumnShard, MetadataColumn
from lakm_scale.formats.labels.file_shards import OpenedShard, open_shards
from lakm_scale.formats.labels.probabilities import ClassProbabilities
from lakm_scale.formats.labels.row_ids import RowIds
from lakm_scale.formats.labels.spooling import SpooledColumn, spool_blocks
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table import SERIES_HEADER
from lakm_scale.io.scratch import ScratchSpace

_POINT_FLAG_PATTERN = re.compile(r"--(header|skip-rows|delimiter|decimal|width|raw-dtype)\b")


def open_column_files(
    listing: FileListing,
    options: ReadOptions,
    scratch_dir: str | os.PathLike[str] | None = None,
) -> MetadataColumn:
    """Open the files in `listing` as one column, without listing any directory again.

    Parameters
    ----------
    listing : the result of `list_column_files`. The selector of `FILE#NAME` names a column of a table, a member of an
        archive, or an array of an HDF5 file or a Zarr group.
    options : the read options, of which only those of `get_label_options` apply.
    scratch_dir : the parent directory for a copy of values that must be parsed or decoded. The default is the
        system's temporary directory.
    """
    try:
        return _open_column(listing, options.get_label_options(), ScratchSpace(scratch_dir))
    except InputError as error:
        if not _POINT_FLAG_PATTERN.search(str(error)):
            raise
        raise InputError(
            f"{error} For a file of labels or weights, such an option goes in label_options, as in "
            "label_options={'header': True} (--label-option header=true)."
        ) from None


def _open_column(listing: FileListing, options: ReadOptions, scratch: ScratchSpace) -> MetadataColumn:
    shards = open_shards(listing, options, scratch)
    file_names = [shard.file.name for shard in shards]
    name = file_names[0] if len(shards) == 1 else f"{file_names[0]} and {len(shards) - 1:,} more"
    id_candidates = tuple(
        RowIds(name, id_name, [partial(_read_ids, listing, options, id_name)]) for id_name in _list_id_names(shards)
    )
    make_column = partial(
        MetadataColumn,
        name,
        shard_names=tuple(ShardName(shard.file.name, shard.file.is_order_ambiguous) for shard in shards),
        id_candidates=id_candidates,
        zarr_files=tuple(shard.file for shard in shards if shard.file_format.directory_markers),
        probabilities=_combine_probabilities(name, shards, listing, options),
    )
    if len(shards) == 1 and shards[0].is_sliceable:
        return make_column(shards[0].rows)
    if all(map(_is_numeric_vector, shards)):
        row_counts = [shard.rows.shape[0] for shard in shards]
        array = ConcatenatedArray([shard.rows for shard in shards], np.cumsum([0, *row_counts]))
        return make_column(array, tuple(map(ColumnShard, file_names, row_counts, strict=True)))
    spool, row_counts = spool_blocks(name, [shard.iter_value_blocks(options) for shard in shards], scratch)
    possible_header = _find_possible_header(shards[0], spool) if options.header is None else None
    return make_column(spool, tuple(map(ColumnShard, file_names, row_counts, strict=True)), possible_header)


def _combine_probabilities(
    name: str, shards: list[OpenedShard], listing: FileListing, options: ReadOptions
) -> ClassProbabilities | None:
    """Return the probabilities of all `shards`, which must have the same classes, or None if they hold labels."""
    shards = [shard for shard in shards if not shard.is_empty]
    class_lists: list[list[Any]] = [
        [] if shard.probabilities is None else shard.probabilities.classes.tolist() for shard in shards
    ]
    for shard, classes in zip(shards, class_lists, strict=True):
        if classes != class_lists[0]:
            raise InputError(
                f"{shard.file.name} and {shards[0].file.name} do not hold probabilities of the same classes, in the "
                "same order. Write all files of labels with the same columns."
            )
    if not any(class_lists):
        return None
    return ClassProbabilities(name, np.array(class_lists[0]), partial(_read_probabilities, listing, options))


def _read_probabilities(listing: FileListing, options: ReadOptions) -> Generator[np.ndarray]:
    """Reopen the files, as `_read_ids` does."""
    for shard in open_shards(listing, options, ScratchSpace()):
        if shard.probabilities is not None:
            yield from shard.probabilities.iter_raw_blocks()


def _is_numeric_vector(shard: OpenedShard) -> bool:
    return shard.is_sliceable and len(shard.rows.shape) == 1 and shard.rows.dtype.kind in "iuf"


def _find_possible_header(first_shard: OpenedShard, spool: SpooledColumn) -> str | None:
    """Return the first label if it could be a header: in a column of text, a label that occurs once looks the same."""
    has_optional_header = "header" in first_shard.file_format.options and not first_shard.is_empty
    if not has_optional_header or first_shard.rows.has_header or first_shard.probabilities is not None:
        return None
    if spool.values is None:
        is_one_column = len(first_shard.rows.column_names) == 1
        return SERIES_HEADER if is_one_column and spool[:1].tolist() == [int(SERIES_HEADER)] else None
    if first_shard.has_selector:
        return None
    first_code = spool.read_stored(0, 1)
    occurrence_count = sum(int((run[:] == first_code).sum()) for run in spool.runs)
    return str(spool[:1][0]) if occurrence_count == 1 else None


def _list_id_names(shards: list[OpenedShard]) -> list[str]:
    """Return the names of the possible id columns that every non-empty shard has."""
    names_by_shard = [shard.list_id_names() for shard in shards if not shard.is_empty]
    if not names_by_shard:
        return []
    return [name for name in names_by_shard[0] if all(name in names for names in names_by_shard)]


def _read_ids(listing: FileListing, options: ReadOptions, id_name: str) -> Generator[Any]:
    """Reopen the files, because extracted copies exist only as long as the task that made them."""
    for shard in open_shards(listing, options, ScratchSpace()):
        yield from shard.iter_id_blocks(id_name, options)
