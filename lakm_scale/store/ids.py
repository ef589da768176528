"""The user's id for each row, stored in input order: integers, or text as UTF-8 bytes with end offsets."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.io.locations import Location, copy_files
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE, read_json, write_zarr_group
from lakm_scale.store.manifest import Segment, SegmentEntry


def write_ids(segment: Segment, ids: Any) -> Segment:
    """Write a NumPy or Arrow array with one id a row, and return `segment` with the id fields of its entry set."""
    import pyarrow as pa

    ids = normalize_ids(ids)
    if pa.types.is_integer(ids.type):
        segment = replace(segment, entry=segment.entry._replace(id_dtype=str(ids.type)))
        values = ids.to_numpy()
    else:
        _, offset_buffer, text_buffer = ids.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[ids.offset :][: len(ids) + 1]
        text = np.frombuffer(text_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
        values = offsets[1:] - offsets[0]
        segment = replace(segment, entry=segment.entry._replace(id_dtype="text", id_bytes=len(text)))
        segment.id_text.create(["byte"])
        segment.id_text.write_all(text)
    segment.ids.create(["input_row"])
    segment.ids.write_all(values)
    return segment


def normalize_ids(ids: Any) -> Any:
    """Return an Arrow array of int64, uint64 or large_string. Integral floats become integers, and nulls become ""."""
    import pyarrow as pa

    if isinstance(ids, np.ndarray):
        ids = pa.array(ids.astype(ids.dtype.newbyteorder("=")))
    if not ids.null_count and (pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type)):
        for integer_type in (pa.int64(), pa.uint64()):
            with suppress(pa.ArrowInvalid):
                return ids.cast(integer_type)
    try:
        if isinstance(ids.type, pa.UuidType):
            ids = pa.array([value and str(value) for value in ids.to_pylist()], pa.large_string())
        text = ids.cast(pa.large_string())
        return text.fill_null("") if text.null_count else text  # `fill_null` would copy it
    except pa.ArrowException:
        raise InputError(f"Ids must be numbers or text, got {ids.type}. Choose another id_column.") from None


class _CopyTask(NamedTuple):
    segment: Segment
    target: Location


@dataclass(frozen=True)
class StoredIds:
    """The ids in the segments of a store, or in the copy of them that is saved with the labels of a fit."""

    segments: Sequence[Segment]

    @property
    def dtype(self) -> str:
        """`int64`, `uint64` or `text`. It is `text` if the segments differ."""
        dtypes = {segment.entry.id_dtype for segment in self.segments}
        return str(dtypes.pop()) if len(dtypes) == 1 else "text"

    @property
    def arrow_type(self) -> Any:
        """The type of the result of `take`."""
        import pyarrow as pa

        return pa.large_string() if self.dtype == "text" else pa.type_for_alias(self.dtype)

    def take(self, rows: np.ndarray) -> Any:
        """Return the ids of the input row numbers `rows`, which may be in any order, as an Arrow array."""
        import pyarrow as pa

        arrow_type = self.arrow_type
        segment_offsets = np.cumsum([0, *(segment.entry.n_rows for segment in self.segments)])
        order = None if (rows[1:] >= rows[:-1]).all() else np.argsort(rows)
        sorted_rows = rows if order is None else rows[order]
        bounds = np.searchsorted(sorted_rows, segment_offsets)
        arrays = [pa.array([], arrow_type)]
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            segment_rows = sorted_rows[bounds[index] : bounds[index + 1]] - segment_offsets[index]
            arrays.append(_read_segment_ids(self.segments[index], segment_rows).cast(arrow_type))
        ids = pa.concat_arrays(arrays)
        return ids if order is None else ids.take(np.argsort(order))

    def save(self, directory: Location, map: Callable[..., Iterable[Any]] = map) -> None:
        """Copy the ids to `directory`, with hard links where possible. `map` runs one task for each segment."""
        write_zarr_group(directory, {"segments": [segment.entry.to_json() for segment in self.segments]})
        tasks = [_CopyTask(segment, directory / str(index)) for index, segment in enumerate(self.segments)]
        list(map(_copy_segment_ids, tasks))


def open_ids(directory: Location) -> StoredIds:
    """Open the ids that `StoredIds.save` wrote."""
    entries = map(SegmentEntry.from_json, read_json(directory / ZARR_METADATA_FILE)["attributes"]["segments"])
    # These segments have no points, so their feature count and dtype are placeholders.
    return StoredIds([Segment(directory / str(index), entry, 0, np.dtype("u1")) for index, entry in enumerate(entries)])


def _copy_segment_ids(task: _CopyTask) -> None:
    segment = task.segment
    write_zarr_group(task.target)
    for array in [segment.ids, segment.id_text] if segment.entry.id_dtype == "text" else [segment.ids]:
        names = [ZARR_METADATA_FILE, *map(array.get_chunk_name, range(array.n_chunks))]
        copy_files(array.path, task.target / array.path.name, names)


def _read_segment_ids(segment: Segment, rows: np.ndarray) -> Any:
    """Return the ids of ascending `rows` of a segment. Only the chunks from the first to the last row are read."""
    import pyarrow as pa

    start = int(rows[0])
    stop = int(rows[-1]) + 1
    if segment.entry.id_dtype != "text":
        return pa.array(segment.ids[start:stop][rows - start])
    offsets = segment.ids[start - 1 : stop] if start else np.append(0, segment.ids[:stop])
    text = segment.id_text[int(offsets[0]) : int(offsets[-1])]
    ids = pa.LargeStringArray.from_buffers(stop - start, pa.py_buffer(offsets - offsets[0]), pa.py_buffer(text))
    return ids.take(rows - start)
