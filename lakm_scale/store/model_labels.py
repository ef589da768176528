"""The labels of an earlier fit as the predictions of a new one, also after rows were appended to their store.

Labels that are fewer than the rows are usually a mistake. So a fit records a fingerprint of its store, and its labels
pair with the first rows of a longer store only if those rows have the same fingerprint.
"""

import os
from bisect import bisect_left
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.io.locations import Location, map_requests, read_byte_range, resolve_location
from lakm_scale.io.storage.base import compute_digest
from lakm_scale.store.chunked_array import CHECKSUM_BYTES, read_json
from lakm_scale.store.reader import Store

LABELS_DIRECTORY = "labels.zarr"
REPORT_FILE = "report.json"
FINGERPRINT_KEY = "store_fingerprint"  # in `report["input"]`
_MAX_FINGERPRINT_CHUNKS = 32  # each costs one small read
_ORIGIN_ATTRIBUTE = "_lakm_origin"


class _ArrayOrigin(NamedTuple):
    array_name: str  # which Dask changes with any assignment to the array
    fingerprint: str | None


class _SampledChunk(NamedTuple):
    path: Location
    n_bytes: int
    segment_name: str | None  # of a segment that was written in object storage; it identifies the content

    def read_identity(self) -> str:
        if self.segment_name is not None:
            return self.segment_name
        with suppress(FileNotFoundError):  # the pass that reads the chunk reports it
            return read_byte_range(self.path, self.n_bytes - CHECKSUM_BYTES, self.n_bytes).hex()
        return ""


class StoreSample(NamedTuple):
    """What the fingerprint of a store covers. It is small enough to send with a task."""

    location: Location
    n_features: int
    dtype_name: str
    segment_lengths: list[int]
    chunks: list[_SampledChunk]

    def compute_fingerprint(self) -> str:
        """Return a digest that survives `append` and a move of the store."""
        identities = list(map_requests(self.location, _SampledChunk.read_identity, self.chunks))
        return compute_digest(self.n_features, self.dtype_name, self.segment_lengths, identities)


def sample_store(store: Store, n_segments: int | None = None) -> StoreSample:
    """Select evenly spaced chunks, including the first and the last, of the first `n_segments` segments, or of all."""
    arrays = [segment.points for segment in store.segments[:n_segments]]
    chunk_offsets = np.cumsum([0, *(array.n_chunks for array in arrays)])
    chunks = []
    for number in np.unique(np.linspace(0, chunk_offsets[-1] - 1, _MAX_FINGERPRINT_CHUNKS).astype(np.int64)):
        index = int(np.searchsorted(chunk_offsets, number, "right")) - 1
        path = arrays[index].get_chunk_path(int(number - chunk_offsets[index]))
        chunks.append(_SampledChunk(path, arrays[index].chunk_bytes, store.manifest.segments[index].directory_name))
    return StoreSample(store.location, store.n_features, store.dtype.name, list(map(len, arrays)), chunks)


def is_store_prefix(store: Store, n_rows: int, fingerprint: str | None) -> bool:
    """Return whether the first `n_rows` rows of `store` are a store that had `fingerprint`."""
    if fingerprint is None or not 0 < n_rows <= store.n_rows:
        return False
    n_segments = bisect_left(store.segment_offsets, n_rows)
    if store.segment_offsets[n_segments] != n_rows:
        return False
    return sample_store(store, n_segments).compute_fingerprint() == fingerprint


def resolve_model_labels(values: Any, storage_options: dict[str, Any] | None) -> Any:
    """Return the labels of `values` if it is a fitted estimator or the directory of a model, and otherwise `values`."""
    if hasattr(values, "to_fitted_model"):
        if not hasattr(values, "labels_"):
            raise InputError("The estimator that was passed as labels has none. Fit it with compute_labels=True.")
        return values.labels_
    directory = find_model_directory(values, storage_options)
    if directory is None:
        return values
    if not (directory / LABELS_DIRECTORY).exists():
        raise InputError(f"{directory} is a model without labels. Pass the output of `lakm predict` instead.")
    return f"{os.fspath(values).rstrip('/')}/{LABELS_DIRECTORY}"


def find_model_directory(path: Any, storage_options: dict[str, Any] | None) -> Location | None:
    """Return the location of `path` if that is the directory of a saved model."""
    if isinstance(path, str | os.PathLike):
        with suppress(InputError):  # it may still be a URL or a pattern that a reader accepts
            directory = resolve_location(path, storage_options)
            if (directory / REPORT_FILE).is_file() and "model" in read_json(directory / REPORT_FILE):
                return directory
    return None


def record_label_origin(labels: Any, report: dict[str, Any]) -> None:
    """Let `get_label_fingerprint` recognize the Dask array `labels`, which the fit of `report` computed."""
    setattr(labels, _ORIGIN_ATTRIBUTE, _ArrayOrigin(labels.name, get_report_fingerprint(report)))


def get_report_fingerprint(report: dict[str, Any]) -> str | None:
    """Return the fingerprint of the store of a fit. Fits on other inputs, and of earlier releases, have none."""
    return report.get("input", {}).get(FINGERPRINT_KEY)


def get_label_fingerprint(values: Any, storage_options: dict[str, Any] | None) -> str | None:
    """Return the fingerprint of the store that `values` label, if they are a fit's `labels_` or `labels.zarr`."""
    if isinstance(values, str | os.PathLike):
        parent, name = os.path.split(os.fspath(values).rstrip("/"))
        directory = find_model_directory(parent or ".", storage_options) if name == LABELS_DIRECTORY else None
        return None if directory is None else get_report_fingerprint(read_json(directory / REPORT_FILE))
    origin = getattr(values, _ORIGIN_ATTRIBUTE, None)
    return origin.fingerprint if isinstance(origin, _ArrayOrigin) and origin.array_name == values.name else None
