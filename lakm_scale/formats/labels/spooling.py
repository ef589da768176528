"""Copy a column that can only be streamed to scratch space, where any slice of it is cheap to read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ConcatenatedArray, iter_row_blocks
from lakm_scale.formats.chunked.dask_arrays import is_dask_array
from lakm_scale.formats.file_format import OpenRequest
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.encoding import NULL_CODE, LabelDictionary, encode_labels, mask_nulls, to_arrow_labels
from lakm_scale.formats.opening import open_object
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.scratch import ScratchSpace

_BLOCK_ROWS = 2**18  # 2 MiB of 64-bit values
_ALIGNMENT_BYTES = 8  # of each run in the file, so that its memory map is aligned for any dtype


@dataclass(frozen=True)
class SpooledColumn:
    """A column in scratch space, stored as consecutive runs. Text is dictionary-encoded.

    Attributes
    ----------
    runs : sliceable 1-D arrays of numbers, or of codes into `values`.
    bounds : (len(runs) + 1,) integers: the first row of each run, then the total row count.
    values : the dictionary of a column of text, else None. Its last entry, which `NULL_CODE` indexes, is "".
    scratch : owns the files of the runs.
    null_mask : a sliceable boolean array that marks nulls among the stored values; None if there are none.
    """

    runs: list[Any]
    bounds: np.ndarray
    values: np.ndarray | None
    scratch: ScratchSpace
    null_mask: Any = None

    @property
    def shape(self) -> tuple[int]:
        return (int(self.bounds[-1]),)

    @property
    def stored_dtype(self) -> np.dtype:
        return ConcatenatedArray(self.runs, self.bounds).dtype.newbyteorder("=")

    def read_stored(self, start: int, stop: int) -> np.ndarray:
        """Return the stored numbers or codes of the rows `start` to `stop`, ignoring `null_mask`."""
        return ConcatenatedArray(self.runs, self.bounds)[start:stop]

    def read_null_mask(self, start: int, stop: int) -> np.ndarray | None:
        """Return the boolean mask of the rows `start` to `stop`, or None if the column has no `null_mask`."""
        return None if self.null_mask is None else np.asarray(self.null_mask[start:stop], bool)

    def read_codes(self, start: int, stop: int) -> np.ndarray:
        """Return the indices into `values` of the rows `start` to `stop`, with `NULL_CODE` for a null."""
        codes = self.read_stored(start, stop)
        mask = self.read_null_mask(start, stop)
        return codes if mask is None else np.where(mask, NULL_CODE, codes)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if self.values is not None:
            return self.values[self.read_codes(start, stop)]
        numbers = self.read_stored(start, stop)
        mask = self.read_null_mask(start, stop)
        return numbers if mask is None else np.ma.array(numbers, mask=mask)


class SpoolResult(NamedTuple):
    column: SpooledColumn
    shard_row_counts: list[int]


@dataclass(frozen=True)
class _EmptyNullMask:
    """The null mask of a run without nulls, which needs no storage."""

    row_count: int

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.zeros(len(range(self.row_count)[rows]), bool)


def spool_column(column: MetadataColumn, scratch: ScratchSpace) -> SpooledColumn:
    """Return the values of `column` in scratch space, copying them to `scratch` unless they are already spooled."""
    if isinstance(column.array, SpooledColumn):
        return column.array
    blocks: Iterator[np.ndarray]
    if is_dask_array(column.array):
        blocks = iter_chunked_values(column.array, column.name)
    else:
        row_count = len(column)
        blocks = (column.read(start, min(start + _BLOCK_ROWS, row_count)) for start in range(0, row_count, _BLOCK_ROWS))
    return spool_blocks(column.name, [blocks], scratch).column


def iter_chunked_values(array: Any, name: str) -> Iterator[np.ndarray]:
    """Return the values of a chunked array of labels or weights, in 1-D blocks."""
    rows = open_object(array, name, OpenRequest(ReadOptions(), is_points=False))
    return (block.reshape(-1) for block in iter_row_blocks(rows))


def spool_blocks(name: str, shards: list[Iterator[Any]], scratch: ScratchSpace) -> SpoolResult:
    """Copy the column `name` to one file in `scratch`. Each of `shards` yields 1-D NumPy or Arrow arrays."""
    dictionary = LabelDictionary()
    has_numbers = False
    runs: list[FileArray] = []
    null_masks: list[FileArray | _EmptyNullMask] = []
    shard_row_counts = []
    with open(scratch.make_path("column"), "wb") as file:
        for blocks in shards:
            row_count = 0
            for block in filter(len, blocks):
                values = _to_numbers(block)
                if values is None:
                    encoded = encode_labels(block)
                    values = dictionary.add(encoded.values, encoded.counts)[encoded.codes]
                else:
                    has_numbers = True
                runs.append(_append_array(file, np.asarray(values)))
                if np.ma.is_masked(values):
                    null_masks.append(_append_array(file, np.ma.getmaskarray(values)))
                else:
                    null_masks.append(_EmptyNullMask(len(values)))
                row_count += len(values)
            shard_row_counts.append(row_count)
    if has_numbers and (dictionary.values or dictionary.null_count):
        raise InputError(f"{name} holds both numbers and text. Labels must be all numbers or all text.")
    texts = None if has_numbers else np.array([*dictionary.values, ""])
    bounds = np.cumsum([0, *map(len, runs)])
    has_nulls = any(isinstance(mask, FileArray) for mask in null_masks)
    null_mask = ConcatenatedArray(null_masks, bounds) if has_nulls else None
    return SpoolResult(SpooledColumn(runs, bounds, texts, scratch, null_mask), shard_row_counts)


def _append_array(file: BinaryIO, values: np.ndarray) -> FileArray:
    array = FileArray(file.name, file.tell(), values.shape, values.dtype)
    file.write(values.tobytes() + bytes(-values.nbytes % _ALIGNMENT_BYTES))
    return array


def _to_numbers(block: Any) -> np.ndarray | None:
    """Return `block` as NumPy numbers, with a mask or NaN for nulls, or None if it is not numeric."""
    if not isinstance(block, np.ndarray) or block.dtype.kind not in "biuf":
        import pyarrow as pa

        block = to_arrow_labels(block)
        numeric_predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
        if not any(predicate(block.type) for predicate in numeric_predicates):
            return None
        if pa.types.is_null(block.type):
            block = block.cast(pa.int8())
        if pa.types.is_integer(block.type) and block.null_count:
            return mask_nulls(block)
        block = (block.cast(pa.float64()) if block.null_count else block).to_numpy(zero_copy_only=False)
    return block if np.ma.isMaskedArray(block) else np.asarray(block)
