"""The labels of a fit or a prediction: one Zarr array in input order, which many tasks write concurrently."""

import hashlib
import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import StoreError
from lakm_scale.formats.chunked.zarr_arrays import LABELS_ATTRIBUTE
from lakm_scale.formats.labels.encoding import to_label_array
from lakm_scale.io.locations import (
    Location,
    LocationLike,
    get_storage,
    list_file_sizes,
    list_names,
    map_requests,
    read_byte_range,
    resolve_location,
)
from lakm_scale.io.transactions.publication import read_published
from lakm_scale.store.chunked_array import (
    CHECKSUM_BYTES,
    ZARR_METADATA_FILE,
    ChunkedArray,
    read_json,
    read_zarr_attributes,
    write_json,
)
from lakm_scale.store.ids import StoredIds, open_ids

LABELS_VERSION = 1
SKIPPED_LABEL = -1
IDS_DIRECTORY = "ids"
_HEADER_BYTES = 1024  # of zarr.json: all that precedes the classes, which may be megabytes
_WRITE_ID_LENGTH = 32  # hexadecimal digits, as in a UUID
_MEMORY_CHUNK_ROWS = 2**20  # the chunk size with which labels in memory are saved


class LabelSlice(NamedTuple):
    """The stored values of consecutive rows, from input row `start`."""

    start: int
    values: np.ndarray


def encode_classes(classes: np.ndarray) -> np.ndarray:
    """Return the stored value of each class, in the narrowest signed dtype: a signed integer itself, else its index."""
    values = classes if _is_stored_directly(classes) else np.arange(len(classes))
    return values.astype(np.min_scalar_type(-max(int(values.max()) + 1, -int(values.min()), 1)))


def decode_labels(stored: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the user's labels for `stored` values. A skipped row gets -1, as text if the labels are text."""
    if _is_stored_directly(classes):
        return stored.astype(np.promote_types(stored.dtype, np.int32), copy=False)
    if classes.dtype.kind in "bu":  # these dtypes cannot represent -1
        if (stored != SKIPPED_LABEL).all():
            return classes[stored]
        classes = classes.astype(object)
    return np.append(classes, str(SKIPPED_LABEL) if classes.dtype.kind == "U" else SKIPPED_LABEL)[stored]


def _is_stored_directly(classes: np.ndarray) -> bool:
    return classes.dtype.kind == "i"


def create_label_array(path: LocationLike, n_rows: int, chunk_rows: int, classes: np.ndarray) -> ChunkedArray:
    """Write the metadata of a label array, and return the array for its chunks to be written."""
    array = ChunkedArray(resolve_location(path), (n_rows,), encode_classes(classes).dtype, chunk_rows)
    attributes: dict[str, Any] = {LABELS_ATTRIBUTE: LABELS_VERSION, "write_id": uuid.uuid4().hex}
    if not _is_stored_directly(classes):
        attributes["classes"] = classes.tolist()
    array.create(["row"], attributes)
    return array


def write_label_slices(array: ChunkedArray, slices: list[LabelSlice], durable: bool = False) -> list[LabelSlice]:
    """Write every chunk that the ordered `slices` cover completely, so that each chunk has one writer.

    Returns the remaining rows, to be passed again together with the adjacent slices of other tasks.
    """
    chunk_rows = array.chunk_rows
    remainders = []
    for start, values in _merge_adjacent_slices(slices):
        stop = start + len(values)
        covered_chunks = range(-(-start // chunk_rows), array.n_chunks if stop == len(array) else stop // chunk_rows)
        for index in covered_chunks:
            array.write_chunk(index, values[index * chunk_rows - start :][:chunk_rows], durable)
        unwritten_ranges = [(start, stop)]
        if covered_chunks:
            unwritten_ranges = [(start, covered_chunks.start * chunk_rows), (covered_chunks.stop * chunk_rows, stop)]
        for range_start, range_stop in unwritten_ranges:
            if range_start < range_stop:
                remainders.append(LabelSlice(range_start, values[range_start - start : range_stop - start].copy()))
    return remainders


def _merge_adjacent_slices(slices: list[LabelSlice]) -> list[LabelSlice]:
    merged: list[LabelSlice] = []
    for label_slice in slices:
        if merged and merged[-1].start + len(merged[-1].values) == label_slice.start:
            merged[-1] = LabelSlice(merged[-1].start, np.concatenate([merged[-1].values, label_slice.values]))
        else:
            merged.append(label_slice)
    return merged


@dataclass(frozen=True)
class LabelArray:
    """Labels in input order, on disk or in memory. A slice returns the user's values, and reads only its chunks."""

    array: ChunkedArray | np.ndarray  # stored values
    classes: np.ndarray  # an integer array, perhaps empty, when the stored values are the labels themselves
    owner: Any = None  # what a pickle must not depend on: scratch space (kept alive here) or a path with credentials
    header: bytes | None = None  # the start of zarr.json when the labels were opened; it holds their `write_id`
    ndim = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def chunk_rows(self) -> int:
        return self.array.chunk_rows if isinstance(self.array, ChunkedArray) else min(len(self), _MEMORY_CHUNK_ROWS)

    @property
    def dtype(self) -> np.dtype:
        return decode_labels(self.array[:0], self.classes).dtype

    @property
    def ids(self) -> StoredIds | None:
        """The ids of the input, if it had any. They are saved with the labels, so these do not depend on the store."""
        directory = self.array.path / IDS_DIRECTORY if isinstance(self.array, ChunkedArray) else None
        return open_ids(directory) if directory is not None and directory.is_dir() else None

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        return decode_labels(self.read_stored(key), self.classes)

    def read_stored(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        """Return the stored values of some rows. Raises a `StoreError` if other labels have replaced these."""
        try:
            return self.array[key]
        finally:
            self.check_not_replaced()

    def check_not_replaced(self) -> None:
        """Raise `StoreError` if other labels replaced these. Their checksums are valid, so call this after reading."""
        if isinstance(self.array, ChunkedArray) and self.header not in (None, _read_header(self.array.path)):
            raise StoreError(
                f"The labels in {self.array.path} were replaced, moved or deleted after they were opened. "
                "Load the model again, or recompute its labels with predict."
            )

    def to_plain_data(self) -> dict[str, Any]:
        """Return built-in and NumPy values for `from_plain_data`, so that a pickle names no internal class.

        Labels in scratch space or behind credentials would be unreadable from a copy, so the result contains them.
        Other labels on disk are only referenced.
        """
        if self.owner is not None or isinstance(self.array, np.ndarray):
            return {"values": self.read_stored(slice(None)), "classes": self.classes}
        return {
            "path": str(self.array.path),
            "shape": self.array.shape,
            "dtype": self.array.dtype,
            "chunk_rows": self.array.chunk_rows,
            "classes": self.classes,
            "header": self.header,
        }

    @classmethod
    def from_plain_data(cls, data: dict[str, Any]) -> LabelArray:
        """Invert `to_plain_data`. No file is read, so a model also loads where its labels are missing."""
        if "values" in data:
            return cls(data["values"], data["classes"])
        array = ChunkedArray(resolve_location(data["path"]), data["shape"], data["dtype"], data["chunk_rows"])
        return cls(array, data["classes"], header=data["header"])

    def save(self, path: LocationLike, classes: np.ndarray) -> None:
        """Copy the labels and their ids to a new label array at `path`, whose stored values refer to `classes`."""
        copy = create_label_array(path, len(self), self.chunk_rows, classes)
        for index in range(copy.n_chunks):
            copy.write_chunk(index, self.read_stored(slice(index * copy.chunk_rows, (index + 1) * copy.chunk_rows)))
        ids = self.ids
        if ids is not None:
            ids.save(copy.path / IDS_DIRECTORY)
            self.check_not_replaced()
        set_content_id(copy.path)


def set_content_id(path: Location) -> None:
    """Replace the random `write_id` of completed labels with a hash of their metadata and chunk checksums.

    Equal labels then have equal bytes, whichever run wrote them.
    """
    file_sizes = list_file_sizes(path)
    chunk_sizes = {name: file_sizes[name] for name in sorted(file_sizes) if "/c." in f"/{name}"}

    def read_checksum(name: str) -> bytes:
        return read_byte_range(path / name, chunk_sizes[name] - CHECKSUM_BYTES, chunk_sizes[name])

    document = read_json(path / ZARR_METADATA_FILE)
    document["attributes"]["write_id"] = ""
    digest = hashlib.sha256(json.dumps([document, list(chunk_sizes.items())]).encode())
    for checksum in map_requests(path, read_checksum, list(chunk_sizes)):
        digest.update(checksum)
    document["attributes"]["write_id"] = digest.hexdigest()[:_WRITE_ID_LENGTH]
    write_json(path / ZARR_METADATA_FILE, document)


def _read_header(path: Location) -> bytes:
    """Return the start of zarr.json, or b"" if there is no array at `path`."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return read_byte_range(path / ZARR_METADATA_FILE, 0, _HEADER_BYTES)
    return b""


def open_label_array(path: LocationLike, owner: Any = None) -> LabelArray:
    """Open the labels that a fit or a prediction wrote."""
    return read_published(resolve_location(path), ZARR_METADATA_FILE, partial(read_labels, owner=owner))


def read_labels(path: Location, owner: Any = None) -> LabelArray:
    """Open a label array inside a directory whose version `read_published` has already resolved."""
    header = _read_header(path)
    document = read_json(path / ZARR_METADATA_FILE)
    attributes = document.get("attributes", {})
    if attributes.get(LABELS_ATTRIBUTE) != LABELS_VERSION:
        raise StoreError(f"{path} does not hold labels that this release of lakm_scale wrote or can read.")
    (chunk_rows,) = document["chunk_grid"]["configuration"]["chunk_shape"]
    array = ChunkedArray(path, tuple(document["shape"]), np.dtype(document["data_type"]), chunk_rows)
    if get_storage(path).has_credentials:
        owner = path
    return LabelArray(array, to_label_array(attributes.get("classes", [])), owner, header)


def is_label_directory(path: Location) -> bool:
    """Return whether `path` holds a label array of this package and nothing else."""
    return LABELS_ATTRIBUTE in read_zarr_attributes(path) and all(
        name in (ZARR_METADATA_FILE, IDS_DIRECTORY) or name.removeprefix("c.").isdigit() for name in list_names(path)
    )
