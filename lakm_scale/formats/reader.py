"""The reader interface: an input is a list of shards, and the reader of a shard yields batches of rows."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib import import_module
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.casting import SUPPORTED_DTYPES, cast_points, is_bfloat16, is_real_dtype, select_storage_dtype
from lakm_scale.formats.discovery.shard_order import SORT_KEYS
from lakm_scale.formats.text_offsets import compute_text_offsets
from lakm_scale.io.input_file import InputFile
from lakm_scale.limits import MAX_FEATURES

LABEL_FILE_OPTIONS = (
    "shard_order",
    "ignore_table_log",
    "mask_and_scale",
    "quotes",
    "missing_labels",
    "label_options",
    "storage_options",
)
# The keys of the option `label_options`.
LABEL_DIALECT_OPTIONS = ("format", "encoding", "header", "skip_rows", "delimiter", "decimal", "width", "raw_dtype")
_DELIMITERS = frozenset("\t ,;|:~^!#$%&*/=@")
_MIN_SEEK_UNITS_PER_BATCH = 4  # an unaligned batch decodes one extra unit, so this limits the overhead to 25%


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. Each field is a keyword of `convert`, which documents it, and a flag of the CLI.

    None selects the default or automatic detection.
    """

    max_rows: int | None = None
    label_column: int | str | None = None
    id_column: int | str | None = None
    columns: int | str | Iterable[int | str] | None = None
    drop_columns: int | str | Iterable[int | str] | None = None
    dtype: Any = None
    format: str | None = None
    member: str | None = None
    shard_order: str | None = None
    ignore_table_log: bool | None = None
    missing_chunks: str | None = None
    mask_and_scale: bool | None = None
    header: bool | None = None
    skip_rows: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    missing_labels: str | Iterable[str] | None = None
    width: int | None = None
    raw_dtype: Any = None
    metadata: Any = None
    label_options: dict[str, Any] | None = None
    storage_options: dict[str, Any] | None = field(default=None, repr=False)  # may contain credentials

    def __post_init__(self) -> None:
        check = self._check_option
        dtype_names = ", ".join(map(str, SUPPORTED_DTYPES))
        check("max_rows", "a positive count", lambda count: isinstance(count, Integral) and int(count) > 0)
        check("skip_rows", "a count", lambda count: isinstance(count, Integral) and int(count) >= 0)
        check("dtype", f"one of {dtype_names}", lambda dtype: np.dtype(dtype) in SUPPORTED_DTYPES)
        check("shard_order", "'natural' or 'lexicographic'", lambda order: order in SORT_KEYS)
        check("missing_chunks", "'error' or 'fill'", lambda action: action in ("error", "fill"))
        for name in ("header", "quotes", "ignore_table_log", "mask_and_scale"):
            check(name, "True or False", lambda value: isinstance(value, bool))
        check("delimiter", "a tab, a space or one punctuation mark", lambda mark: mark in _DELIMITERS)
        check("decimal", "'.' or ',', and not the delimiter", lambda mark: mark in {".", ","} - {self.delimiter})
        check("encoding", "a text encoding such as 'cp1252'", lambda encoding: bool("a".encode(encoding)))
        check("metadata", "a path or a list of paths", _is_path_or_paths)
        check("width", "a positive count", lambda count: isinstance(count, Integral) and int(count) > 0)
        check("raw_dtype", "a real NumPy dtype or 'bfloat16'", lambda dtype: is_bfloat16(dtype) or is_real_dtype(dtype))
        check(
            "label_options",
            f"a dict with keys among {', '.join(LABEL_DIALECT_OPTIONS)}",
            lambda options: isinstance(options, dict) and set(options) <= set(LABEL_DIALECT_OPTIONS),
        )

    def _check_option(self, name: str, expected: str, is_valid: Callable[[Any], bool]) -> None:
        value = getattr(self, name)
        with suppress(TypeError, LookupError):
            if value is None or is_valid(value):
                return
        raise InputError(f"{name} must be {expected}, got {value!r}.")

    def get_label_options(self) -> ReadOptions:
        """Return the options for files of labels and weights: those shared with the points, then `label_options`."""
        shared = {name: getattr(self, name) for name in (*LABEL_FILE_OPTIONS, "encoding")}
        return ReadOptions(**shared | (self.label_options or {}))

    def get_metadata_options(self) -> ReadOptions:
        """Return the options for the files of `metadata`."""
        return ReadOptions(**{name: getattr(self, name) for name in LABEL_FILE_OPTIONS})

    @property
    def requested_format(self) -> str | None:
        """The name of the format that overrides the suffixes of files. A `width` implies raw values."""
        return "raw" if self.format is None and self.width is not None else self.format

    @property
    def selects_columns(self) -> bool:
        """Whether any option assigns roles to columns."""
        return any(value is not None for value in (self.label_column, self.id_column, self.columns, self.drop_columns))


def _is_path_or_paths(value: Any) -> bool:
    paths = value if isinstance(value, list | tuple) else [value]
    return bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)


class RowBatch(NamedTuple):
    """Consecutive rows of one shard."""

    points: np.ndarray  # (n_rows, n_features) in one of SUPPORTED_DTYPES; each row is contiguous, with any row stride
    labels: Any = None  # (n_rows,) NumPy or Arrow array of the values in the file, not of codes
    ids: Any = None  # (n_rows,) NumPy or Arrow array

    def slice_rows(self, start: int, stop: int) -> RowBatch:
        """Return a view of the rows `start` to `stop`."""
        return RowBatch(
            self.points[start:stop],
            None if self.labels is None else self.labels[start:stop],
            None if self.ids is None else self.ids[start:stop],
        )


class Reader(ABC):
    """The reader of one shard. Construction reads only the header, and a file's reader pickles without its data.

    Attributes
    ----------
    name : identifies the shard in messages and in the manifest.
    n_features, dtype : of the points. `dtype` is one of `SUPPORTED_DTYPES`.
    n_rows : None for a stream whose row count is unknown until its end.
    has_labels, has_ids : whether batches include labels and ids.
    has_default_labels : whether the labels were not requested with `label_column`, so that a file may replace them.
    is_order_ambiguous : see `ShardName`.
    column_names : of the features, if the points are an array that was made from a data frame.
    source_file : the file of the shard; None for an object or a store.
    """

    name: str
    n_features: int
    dtype: np.dtype
    n_rows: int | None = None
    has_labels: bool = False
    has_ids: bool = False
    has_default_labels: bool = False
    is_order_ambiguous: bool = False
    column_names: list[str] | None = None
    source_file: InputFile | None = None

    @abstractmethod
    def iter_batches(self, batch_rows: int, threads: int = 1) -> Iterator[RowBatch]:
        """Yield batches of `batch_rows` rows, of which only the last may be shorter, decoding on up to `threads`."""

    def iter_bounded_batches(self, batch_rows: int, max_text_bytes: int | None, threads: int) -> Iterator[RowBatch]:
        """Like `iter_batches`, but a reader of text ids or labels ends a batch once they reach `max_text_bytes`."""
        return self.iter_batches(batch_rows, threads)

    def describe_feature(self, index: int) -> str:
        """Return the phrase that identifies the feature `index` in a message."""
        return f"column {index if self.column_names is None else repr(self.column_names[index])}"

    def get_table_metadata(self) -> dict[str, Any]:
        """Return the column roles and the dialect of a table, for the manifest."""
        return {}

    def can_seek(self, batch_rows: int) -> bool:
        """Return whether `read_batch` on ranges of `batch_rows` rows costs little more than a sequential read."""
        return False

    def read_batch(self, start: int, stop: int) -> RowBatch:
        """Return the rows `start` to `stop`. It requires `can_seek`."""
        raise NotImplementedError

    def make_empty_reader(self, name: str | None = None) -> Reader:
        """Return a reader with the same schema and no rows."""
        return _EmptyReader(self, name or self.name)


class _EmptyReader(Reader):
    def __init__(self, template: Reader, name: str) -> None:
        self.name = name
        self.n_rows = 0
        self.n_features = template.n_features
        self.dtype = template.dtype
        self.has_labels = template.has_labels
        self.has_ids = template.has_ids
        self.has_default_labels = template.has_default_labels
        self._table_metadata = template.get_table_metadata()

    def get_table_metadata(self) -> dict[str, Any]:
        return dict(self._table_metadata)

    def iter_batches(self, batch_rows: int, threads: int = 1) -> Iterator[RowBatch]:
        return iter(())


class SeekableReader(Reader):
    """A shard with cheap random access, on which passes run in place, without a conversion."""

    n_rows: int
    has_high_latency: bool = False  # each read is a network request, so reads should be prefetched

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the points of the rows `start` to `stop`, with the layout of `RowBatch.points`."""

    def locate_row(self, row: int) -> tuple[str, int]:
        """Return the name of the shard that holds `row`, and the index of the row in it, for messages."""
        return self.name, row

    def iter_batches(self, batch_rows: int, threads: int = 1) -> Iterator[RowBatch]:
        for start in range(0, self.n_rows, batch_rows):
            yield self.read_batch(start, min(start + batch_rows, self.n_rows))

    def can_seek(self, batch_rows: int) -> bool:
        return True

    def read_batch(self, start: int, stop: int) -> RowBatch:
        return RowBatch(self.read(start, stop))


class StreamReader(Reader):
    """A shard that is read sequentially, in blocks of the size and dtype that suit its format.

    A subclass implements `iter_blocks`. This class casts the blocks, applies `max_rows` and forms the batches. If the
    format stores rows in independently decodable units, the subclass sets `seek_unit_rows` to their row count and
    implements `iter_blocks_in_range`.
    """

    seek_unit_rows: int | None = None

    def __init__(self, name: str, n_rows: int | None, n_features: int, dtype: np.dtype, options: ReadOptions) -> None:
        check_feature_count(name, n_features)
        self.name = name
        self.n_features = n_features
        self.options = options
        self.n_rows = None if n_rows is None else min(n_rows, options.max_rows or n_rows)
        self.dtype = select_storage_dtype(name, dtype, options.dtype)

    @abstractmethod
    def iter_blocks(self, threads: int) -> Generator[RowBatch]:
        """Yield all rows, in blocks of any length and any real dtype."""

    def iter_blocks_in_range(self, start: int, stop: int) -> Generator[RowBatch]:
        """Yield the rows `start` to `stop`, as `iter_blocks` does."""
        raise NotImplementedError

    def iter_batches(self, batch_rows: int, threads: int = 1) -> Iterator[RowBatch]:
        with closing(self.iter_blocks(threads)) as blocks:
            yield from rebatch(self._cast_blocks(blocks), batch_rows)

    def can_seek(self, batch_rows: int) -> bool:
        if self.seek_unit_rows is None:
            return False
        return batch_rows % self.seek_unit_rows == 0 or batch_rows >= _MIN_SEEK_UNITS_PER_BATCH * self.seek_unit_rows

    def read_batch(self, start: int, stop: int) -> RowBatch:
        with closing(self.iter_blocks_in_range(start, stop)) as blocks:
            (batch,) = rebatch(self._cast_blocks(blocks, start, stop), stop - start)
        return batch

    def _cast_blocks(self, blocks: Iterator[RowBatch], start: int = 0, stop: int | None = None) -> Iterator[RowBatch]:
        """Cast `blocks`, which begin at the row `start`, truncate them at `stop` or `max_rows`, and count the rows."""
        row_limit = stop or self.options.max_rows
        may_round = self.options.dtype is not None
        next_row = start
        for block in blocks:
            if row_limit is not None:
                block = block.slice_rows(0, row_limit - next_row)
            points = cast_points(block.points, self.dtype, may_round, self.name, next_row)
            yield block._replace(points=points)
            next_row += len(points)
            if next_row == row_limit:
                break
        if (stop or self.n_rows) not in (None, next_row):
            is_cropped = 0 < next_row < (self.n_rows or 0)
            remedy = f" If it was cropped on purpose, pass max_rows={next_row} (--max-rows {next_row})."
            raise InputError(
                f"{self.name} declares {self.n_rows:,} rows, but holds {next_row:,}. Copy or write it again."
                f"{remedy if is_cropped else ''}"
            )


def check_feature_count(name: str, n_features: int, remedy: str = "") -> None:
    """Raise `InputError`, ending in `remedy`, if the input `name` has an unsupported number of features."""
    if not 1 <= n_features <= MAX_FEATURES:
        raise InputError(f"{name} has {n_features:,} features; the limit is 1 to {MAX_FEATURES:,}. {remedy}".strip())


def rebatch(blocks: Iterable[RowBatch], batch_rows: int, max_text_bytes: int | None = None) -> Iterator[RowBatch]:
    """Split and concatenate `blocks` of any lengths into C-contiguous batches of `batch_rows` rows.

    A batch ends early, with the row at which its text ids and labels reach `max_text_bytes`. The boundaries depend
    only on the rows, not on the lengths of `blocks`, so a resumed conversion finds the same ones.
    """
    buffer = None
    label_slices = []
    id_slices = []
    buffered_rows = 0
    text_bytes = 0
    for block in blocks:
        text_offsets = None if max_text_bytes is None else compute_text_offsets([block.labels, block.ids])
        start = 0
        while start < len(block.points):
            stop = min(start + batch_rows - buffered_rows, len(block.points))
            is_text_full = False
            if text_offsets is not None and max_text_bytes is not None:
                max_offset = int(text_offsets[start]) + max_text_bytes - text_bytes
                stop = min(stop, int(text_offsets.searchsorted(max_offset)))
                is_text_full = text_offsets[stop] >= max_offset
                text_bytes += int(text_offsets[stop] - text_offsets[start])
            rows = block.slice_rows(start, stop)
            row_count = stop - start
            start += row_count
            if row_count == batch_rows and rows.points.flags.c_contiguous:
                text_bytes = 0
                yield rows
                continue
            if buffer is None:
                buffer = np.empty((batch_rows, rows.points.shape[1]), rows.points.dtype)
            buffer[buffered_rows : buffered_rows + row_count] = rows.points
            label_slices.append(rows.labels)
            id_slices.append(rows.ids)
            buffered_rows += row_count
            if buffered_rows == batch_rows or is_text_full:
                yield _flush_batch(buffer[:buffered_rows], label_slices, id_slices)
                buffer = None
                buffered_rows = 0
                text_bytes = 0
    if buffer is not None:
        yield _flush_batch(buffer[:buffered_rows], label_slices, id_slices)


def _flush_batch(points: np.ndarray, label_slices: list[Any], id_slices: list[Any]) -> RowBatch:
    """Concatenate and clear the lists of slices, so that their blocks are freed before the batch is consumed."""
    batch = RowBatch(points, _concatenate_column(label_slices), _concatenate_column(id_slices))
    label_slices.clear()
    id_slices.clear()
    return batch


def _concatenate_column(slices: list[Any]) -> Any:
    if slices[0] is None:
        return None
    if isinstance(slices[0], np.ndarray):
        return np.concatenate(slices)
    import pyarrow

    # Slices of one column can differ in type, as when only some contain a fraction or a null.
    tables = [pyarrow.table({"values": values}) for values in slices]
    try:
        return pyarrow.concat_tables(tables, promote_options="permissive")["values"].combine_chunks()
    except pyarrow.ArrowException as error:
        raise InputError(f"A label or id column changes its type between rows ({error}). Give it one type.") from None


def import_optional_dependency(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise `InputError` that names the package `extra` to install for `purpose`."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs {module}. Install it with: pip install 'lakm_scale[{extra}]'") from None
