"""`MetadataColumn`: one label or weight for each row, from an array or from files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.shard_order import ShardName
from lakm_scale.formats.labels.encoding import EncodedLabels, encode_labels
from lakm_scale.formats.labels.probabilities import ClassProbabilities
from lakm_scale.formats.labels.row_ids import RowIds
from lakm_scale.formats.reader import Reader
from lakm_scale.formats.tabular.table import SERIES_HEADER
from lakm_scale.io.input_file import InputFile

WEIGHT_ROLE = "sample_weight"  # the name of the one kind of column that cannot hold class probabilities


class ColumnShard(NamedTuple):
    """One file of a column."""

    name: str
    row_count: int


@dataclass(frozen=True)
class MetadataColumn:
    """Labels or weights that are given separately from the points. A slice reads only its own rows.

    Attributes
    ----------
    name : identifies the column in messages.
    array : sliceable, of shape (n_samples,) or (n_samples, 1).
    shards : the name and row count of each file; empty for a single array that is read in place.
    possible_header : the first line of a text file, if it was read as a label but could be a header.
    shard_names : the files, for `check_shard_order`.
    id_candidates : what could identify the rows: the index of a series, or the other columns of a table.
    zarr_files : the shards that are Zarr directories. The labels of a fit store their ids in a subdirectory.
    unmatched_count : the rows of the points for which a join by id found no value.
    probabilities : the class probabilities of which `array` is the arg-max, if the labels were given as such.
    """

    name: str
    array: Any
    shards: tuple[ColumnShard, ...] = ()
    possible_header: str | None = None
    shard_names: tuple[ShardName, ...] = ()
    id_candidates: tuple[RowIds, ...] = ()
    zarr_files: tuple[InputFile, ...] = ()
    unmatched_count: int = 0
    probabilities: ClassProbabilities | None = None

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def drop_ids(self) -> MetadataColumn:
        """Return the column without its ids and probabilities, which is cheaper to send to a worker."""
        return replace(self, id_candidates=(), zarr_files=(), probabilities=None)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the values of the rows `start` to `stop`: 1-D, and masked if integers include nulls."""
        values = self.array[start:stop]
        return (values if np.ma.isMaskedArray(values) else np.asarray(values)).reshape(-1)

    def read_encoded(self, start: int, stop: int) -> EncodedLabels:
        """Return `encode_labels(self.read(start, stop))`, without decoding text that is dictionary-encoded."""
        if getattr(self.array, "values", None) is None:
            return encode_labels(self.read(start, stop))
        stored_codes = encode_labels(self.array.read_codes(start, stop))
        texts = encode_labels(self.array.values[stored_codes.values])
        counts = np.bincount(texts.codes, stored_codes.counts[:-1], len(texts.counts)).astype(np.int64)
        return EncodedLabels(texts.values, texts.codes[stored_codes.codes], counts)

    def check_row_count(self, n_rows: int, points_name: str, may_be_longer: bool = False) -> None:
        """Raise `InputError` unless there are `n_rows` values, or more if `may_be_longer` (under `max_rows`)."""
        header = self.possible_header
        is_series_header = header == SERIES_HEADER  # also a common first label, so it is suspect only if one too many
        is_suspect = len(self) == n_rows + 1 if is_series_header else header is not None
        if len(self) < n_rows or (len(self) > n_rows and (is_suspect or not may_be_longer)):
            remedy = ""
            if is_suspect and is_series_header:
                remedy = (
                    " If its first line, 0, is the header that pandas writes for a Series, pass "
                    "label_options={'header': True} (--label-option header=true); if it is a label, pass False."
                )
            elif is_suspect and len(self) > n_rows + 1 and not may_be_longer:
                count = len(self) - n_rows
                remedy = (
                    f" If the file starts with titles, such as {header!r}, skip those lines and any blank ones among "
                    f"them with label_options={{'skip_rows': {count}}} (--label-option skip-rows={count})."
                )
            elif is_suspect:
                remedy = f" If {header!r} is a header, give the file as FILE#{header}; if not, as FILE#0."
            raise _make_count_error(ColumnShard(self.name, len(self)), points_name, n_rows, remedy)

    def has_one_file_per_shard(self, readers: Sequence[Reader]) -> bool:
        """Return whether the points have several shards, and this column has one file for each."""
        return len(self.shards) == len(readers) > 1

    def check_shard_row_count(self, readers: Sequence[Reader], shard_index: int, n_rows: int) -> None:
        """Raise `InputError` if the file that corresponds to `readers[shard_index]` does not have `n_rows` values."""
        if self.has_one_file_per_shard(readers):
            shard = self.shards[shard_index]
            if shard.row_count != n_rows:
                raise _make_count_error(shard, readers[shard_index].name, n_rows)


def _make_count_error(shard: ColumnShard, points_name: str, n_rows: int, remedy: str = "") -> InputError:
    return InputError(
        f"{shard.name} has {shard.row_count:,} values, but {points_name} has {n_rows:,} rows. "
        f"Give one value for each row, in the same order.{remedy}"
    )


def check_single_column(name: str, shape: tuple[Any, ...], remedy: str = "") -> None:
    """Raise `InputError`, ending in `remedy`, unless `shape` is (n_samples,) or (n_samples, 1)."""
    if not shape or shape[1:] not in ((), (1,)):
        raise InputError(f"{name} has shape {shape}, but it must hold one value for each row.{remedy}")
