"""The store format: the manifest and the arrays of a segment. `docs/store-format.md` describes it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.chunking import get_even_chunk_rows
from lakm_scale.errors import StoreError
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location, list_names
from lakm_scale.io.transactions.base import describe_unfinished_output
from lakm_scale.kernels.rows.grouping import make_row_key
from lakm_scale.limits import MIB
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE, ChunkedArray, read_zarr_attributes, write_zarr_group

_SHARED_SEGMENTS_VERSION = 2  # the format that allows a segment to hold rows of several shards
_READABLE_VERSIONS = (1, _SHARED_SEGMENTS_VERSION)
ID_CHUNK_BYTES = 4 * MIB  # part of the format: readers derive the chunk size of `ids` and `id_text` from it
SEGMENTS_DIRECTORY = "segments"
_STORE_ATTRIBUTE = "lakm_store"


class SegmentEntry(NamedTuple):
    """The manifest's record of one segment."""

    shard: int  # the first of its `ShardGroup`
    row_in_shard: int  # of its first input row, counted from the start of that shard
    n_rows: int
    chunk_rows: int  # of `points`
    n_runs: int
    code_dtype: str
    id_dtype: str | None = None  # "int64", "uint64" or "text"
    id_bytes: int = 0  # of all its text ids
    directory_name: str | None = None  # its name under `segments`, if that is not its index

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Its keys are part of the store format, and are independent of the field names."""
        document = {
            "shard": self.shard,
            "row_in_shard": self.row_in_shard,
            "n_rows": self.n_rows,
            "chunk_rows": self.chunk_rows,
            "n_runs": self.n_runs,
            "code_dtype": self.code_dtype,
            "id_dtype": self.id_dtype,
            "id_bytes": self.id_bytes,
        }
        return document if self.directory_name is None else document | {"folder": self.directory_name}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> SegmentEntry:
        return cls(
            shard=document["shard"],
            row_in_shard=document["row_in_shard"],
            n_rows=document["n_rows"],
            chunk_rows=document["chunk_rows"],
            n_runs=document["n_runs"],
            code_dtype=document["code_dtype"],
            id_dtype=document["id_dtype"],
            id_bytes=document["id_bytes"],
            directory_name=document.get("folder"),
        )


@dataclass(frozen=True)
class Manifest:
    """The contents of a store. It is written last, so it marks the store as complete."""

    n_features: int
    dtype: str
    shards: list[str]  # file names, in the order read
    segments: list[SegmentEntry]
    label_values: list[Any]  # the value of each code
    label_counts: list[int]  # the row count of each code
    null_count: int  # rows without a label
    nonfinite_count: int  # rows with NaN or infinity
    table_metadata: dict[str, Any]  # how conversion interpreted the columns and lines of a table
    # The CRC-32C of each shard's first point, or None for an empty shard: an index for duplicate detection.
    # It is optional, and stored outside the manifest so that every reader of format 1 still opens the store.
    first_row_checksums: list[int | None] | None = None
    shard_rows: list[int] | None = None  # the row count of each shard; None if the segments imply it

    @property
    def format_version(self) -> int:
        """The lowest version that can describe the store, so that earlier releases read every store that they can."""
        return 1 if self.shard_rows is None else _SHARED_SEGMENTS_VERSION

    def get_shard_rows(self) -> list[int]:
        """Return the row count of each shard."""
        if self.shard_rows is not None:
            return self.shard_rows
        row_counts = [0] * len(self.shards)
        for entry in self.segments:
            row_counts[entry.shard] += entry.n_rows
        return row_counts

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Its keys are part of the store format, and are independent of the field names."""
        document = {
            "n_features": self.n_features,
            "dtype": self.dtype,
            "shards": self.shards,
            "segments": [entry.to_json() for entry in self.segments],
            "labels": self.label_values,
            "counts": self.label_counts,
            "null_count": self.null_count,
            "nonfinite_count": self.nonfinite_count,
            "understood": self.table_metadata,
        }
        return document if self.shard_rows is None else document | {"shard_rows": self.shard_rows}

    @classmethod
    def from_json(cls, document: dict[str, Any], first_row_checksums: list[int | None] | None = None) -> Manifest:
        return cls(
            n_features=document["n_features"],
            dtype=document["dtype"],
            shards=document["shards"],
            segments=[SegmentEntry.from_json(entry) for entry in document["segments"]],
            label_values=document["labels"],
            label_counts=document["counts"],
            null_count=document["null_count"],
            nonfinite_count=document["nonfinite_count"],
            table_metadata=document["understood"],
            first_row_checksums=first_row_checksums,
            shard_rows=document.get("shard_rows"),
        )


class SegmentArray(NamedTuple):
    """An array of a segment, with the Zarr names of its dimensions."""

    array: ChunkedArray
    dimension_names: list[str]


class Runs(NamedTuple):
    """The runs of a segment. Run i is the stored rows `bounds[i]:bounds[i + 1]`."""

    bounds: np.ndarray  # (n_runs + 1,) int64
    codes: np.ndarray  # (n_runs,)


@dataclass(frozen=True)
class Segment:
    """Consecutive input rows, stored in runs of one label each. It is small enough to send with a task."""

    path: Location
    entry: SegmentEntry
    n_features: int
    dtype: np.dtype
    exceeds_page_cache: bool = False

    @property
    def first_row_key(self) -> int:
        return make_row_key(self.entry.shard, self.entry.row_in_shard)

    @property
    def points(self) -> ChunkedArray:
        """The rows in stored order."""
        shape = (self.entry.n_rows, self.n_features)
        return ChunkedArray(self.path / "points", shape, self.dtype, self.entry.chunk_rows, self.exceeds_page_cache)

    @property
    def positions(self) -> ChunkedArray:
        """For each stored row, its index among the segment's input rows."""
        return self._get_single_chunk_array("positions", self.entry.n_rows, "uint32")

    @property
    def run_starts(self) -> ChunkedArray:
        """The first stored row of each run."""
        return self._get_single_chunk_array("run_starts", self.entry.n_runs, "uint32")

    @property
    def run_codes(self) -> ChunkedArray:
        """For each run, its index into `Manifest.label_values`, or -1 for no label."""
        return self._get_single_chunk_array("run_codes", self.entry.n_runs, self.entry.code_dtype)

    @property
    def ids(self) -> ChunkedArray:
        """In input order: each row's integer id, or the offset at which its text ends in `id_text`."""
        dtype = "int64" if self.entry.id_dtype == "text" else self.entry.id_dtype
        return self._get_id_array("ids", self.entry.n_rows, np.dtype(dtype))

    @property
    def id_text(self) -> ChunkedArray:
        """The UTF-8 bytes of the text ids, concatenated."""
        return self._get_id_array("id_text", self.entry.id_bytes, np.dtype("uint8"))

    def list_arrays(self) -> list[SegmentArray]:
        """Return every array that the segment has."""
        arrays = [
            SegmentArray(self.points, ["row", "feature"]),
            SegmentArray(self.positions, ["row"]),
            SegmentArray(self.run_starts, ["run"]),
            SegmentArray(self.run_codes, ["run"]),
        ]
        if self.entry.id_dtype is not None:
            arrays.append(SegmentArray(self.ids, ["input_row"]))
        if self.entry.id_dtype == "text":
            arrays.append(SegmentArray(self.id_text, ["byte"]))
        return arrays

    def read_runs(self) -> Runs:
        """Read and verify the bounds and the label codes of the runs."""
        bounds = np.append(self.run_starts.read_chunk(0).astype(np.int64), self.entry.n_rows)
        return Runs(bounds, self.run_codes.read_chunk(0))

    def _get_single_chunk_array(self, name: str, length: int, dtype: str) -> ChunkedArray:
        return ChunkedArray(self.path / name, (length,), np.dtype(dtype), length)

    def _get_id_array(self, name: str, length: int, dtype: np.dtype) -> ChunkedArray:
        return ChunkedArray(
            self.path / name, (length,), dtype, get_even_chunk_rows(length, dtype.itemsize, ID_CHUNK_BYTES)
        )


def get_segment_path(root: Location, index: int, entry: SegmentEntry) -> Location:
    """Return the directory of segment `index` of the store at `root`."""
    return root / f"{SEGMENTS_DIRECTORY}/{entry.directory_name or index}"


def write_manifest(root: Location, manifest: Manifest) -> None:
    """Write the root zarr.json of a store atomically."""
    document = manifest.to_json()
    record = {"version": manifest.format_version, "checksum": _compute_checksum(document), "manifest": document}
    write_zarr_group(root, {_STORE_ATTRIBUTE: record | {"first_row_checksums": manifest.first_row_checksums}})


def read_manifest(root: Location) -> Manifest:
    """Read and verify the manifest of the store at `root`. Raises `StoreError` if there is no valid one."""
    record = read_zarr_attributes(root).get(_STORE_ATTRIBUTE)
    if record is None:
        cause = "has no manifest" if root.exists() else "does not exist"
        remedy = describe_unfinished_output(root) or " Check the path, or make one with `lakm convert`."
        raise StoreError(f"{root} is not a store: it {cause}.{remedy}")
    if record.get("version") not in _READABLE_VERSIONS:
        raise StoreError(
            f"{root} has store format {record.get('version')}, and this release reads up to "
            f"{max(_READABLE_VERSIONS)}. Upgrade lakm_scale."
        )
    fields = record.get("manifest")
    if record.get("checksum") != _compute_checksum(fields):
        raise StoreError(
            f"{root}/{ZARR_METADATA_FILE} is damaged: its checksum does not match. Restore it, or convert again."
        )
    return Manifest.from_json(fields, record.get("first_row_checksums"))


def has_manifest(root: Location) -> bool:
    """Return whether `root` has a manifest, valid or not."""
    return _STORE_ATTRIBUTE in read_zarr_attributes(root)


def is_store_location(root: Location) -> bool:
    """Return whether `root` is a store, complete or unfinished, rather than a file or a directory of other input."""
    try:
        if root.is_file():
            return False
    except AccessError:  # without the permission to list, a prefix cannot be seen, but its manifest can
        with suppress(AccessError):
            if has_manifest(root):
                return True
        raise
    return has_manifest(root) or bool(describe_unfinished_output(root) and list_names(root) <= {SEGMENTS_DIRECTORY})


def is_store_directory(root: Location) -> bool:
    """Return whether `root` holds a store and nothing else."""
    return has_manifest(root) and list_names(root) <= {ZARR_METADATA_FILE, SEGMENTS_DIRECTORY}


def _compute_checksum(fields: Any) -> int:
    return crc32c(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
