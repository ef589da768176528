"""`Store`: the public view of a completed store."""

import json
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from glob import has_magic
from typing import Any

import numpy as np

from lakm_scale.dask_compat import get_meta
from lakm_scale.display.escaping import to_printable
from lakm_scale.display.html import SummaryMixin, render_store_details
from lakm_scale.display.meter import Progress
from lakm_scale.display.progress import ProgressCallback, open_progress
from lakm_scale.display.text import summarize_store
from lakm_scale.errors import InputError, StoreError
from lakm_scale.formats.discovery.listing import is_path_input, iter_paths
from lakm_scale.formats.labels.encoding import to_label_array
from lakm_scale.io.locations import (
    Location,
    LocationLike,
    get_storage,
    is_supported_location,
    resolve_location,
    supports_rename,
)
from lakm_scale.io.storage.registry import is_remote_url
from lakm_scale.limits import MIB, ResourceBudget, get_physical_memory
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE, ChunkedArray, read_json
from lakm_scale.store.ids import StoredIds
from lakm_scale.store.manifest import (
    SEGMENTS_DIRECTORY,
    Segment,
    get_segment_path,
    is_store_location,
    read_manifest,
)

_PAGE_CACHE_FRACTION = 0.8  # of physical memory; a larger store cannot stay cached between passes
_VERIFY_THREAD_BYTES = 32 * MIB  # the chunks that one thread has mapped or prefetched


class Store(SummaryMixin):
    """Points on disk or in object storage, grouped by predicted cluster.

    `convert` and `open_store` return one, and estimators accept it as `X`. Opening it reads only its manifest. Rows
    have two orders: *input order*, as they were converted, and *stored order*, by segment and then by label.

    Parameters
    ----------
    path : str or path-like
        The directory of the store. For a URL that needs `storage_options`, use `open_store`.

    Attributes
    ----------
    path : str
        The absolute path or the URL, without credentials.
    n_rows, n_features : int
    shape : tuple of int
        `(n_rows, n_features)`.
    dtype : numpy.dtype
        Of the points: uint8, int8, float16, float32 or float64.
    manifest : Manifest
        The parsed manifest.
    segment_offsets : list of int
        The input row at which each segment starts, followed by `n_rows`.

    Raises
    ------
    StoreError
        If `path` is not a completed store, its manifest is damaged, or its format version is unknown.
    """

    def __init__(self, path: LocationLike) -> None:
        self.location = resolve_location(path)
        self.path = str(self.location)
        self._manifest_token = _get_metadata_token(self.location)
        self.manifest = read_manifest(self.location)
        self.n_features = self.manifest.n_features
        self.dtype = np.dtype(self.manifest.dtype)
        self.segment_offsets: list[int] = np.cumsum([0, *(entry.n_rows for entry in self.manifest.segments)]).tolist()
        self.n_rows = self.segment_offsets[-1]
        self.shape = (self.n_rows, self.n_features)
        exceeds_page_cache = self._point_bytes > _PAGE_CACHE_FRACTION * get_physical_memory()
        self._segments = [
            Segment(
                get_segment_path(self.location, index, entry), entry, self.n_features, self.dtype, exceeds_page_cache
            )
            for index, entry in enumerate(self.manifest.segments)
        ]

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        shape = f"{self.n_rows:,} x {self.n_features} {self.dtype}"
        return f"<Store {to_printable(self.path)}: {shape}, {len(self.classes):,} labels>"

    @property
    def segments(self) -> list[Segment]:
        """The segments in input order. Raises `StoreError` if the store has changed since it was opened."""
        # Chunks written under a later manifest would pass their checksums, and give wrong labels.
        token = _get_metadata_token(self.location)
        if token != self._manifest_token:
            if read_manifest(self.location) != self.manifest:
                raise StoreError(f"{self.path} has changed since it was opened. Open it again with open_store.")
            self._manifest_token = token
        return self._segments

    @cached_property
    def classes(self) -> np.ndarray:
        """ndarray of shape (n_classes,): the distinct predicted labels, sorted. They are all numbers or all text."""
        return np.sort(to_label_array(self.manifest.label_values))

    @cached_property
    def counts(self) -> np.ndarray:
        """ndarray of shape (n_classes,), int64: the number of rows with each of `classes`."""
        return np.array(self.manifest.label_counts, np.int64)[np.argsort(to_label_array(self.manifest.label_values))]

    @property
    def has_ids(self) -> bool:
        """bool: whether each row has an id, from the `id_column` of the conversion."""
        return self.manifest.segments[0].id_dtype is not None

    def ids(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read the ids of a range of input rows.

        Parameters
        ----------
        start : int, default=0
        stop : int, optional
            The range, as in the slice `[start:stop]`. By default it ends after the last row.

        Returns
        -------
        ndarray of shape (stop - start,)
            int64 or uint64, or an object array of `str` for text ids.

        Raises
        ------
        InputError
            If the store has no ids.
        """
        return self.ids_at(np.arange(*slice(start, stop).indices(self.n_rows)))

    def ids_at(self, rows: Any) -> np.ndarray:
        """Read the ids of selected input rows.

        Parameters
        ----------
        rows : array-like of int, shape (n_selected,)
            Input row numbers from 0 to `n_rows - 1`, in any order. They may repeat.

        Returns
        -------
        ndarray of shape (n_selected,)
            In the order of `rows`: int64 or uint64, or an object array of `str` for text ids.

        Raises
        ------
        InputError
            If the store has no ids, or a row number is out of range.
        """
        return np.asarray(self.read_arrow_ids(rows).to_numpy(zero_copy_only=False))

    def read_arrow_ids(self, rows: Any) -> Any:
        """Read ids as `ids_at` does, without creating a Python object for each text id.

        Parameters
        ----------
        rows : array-like of int, shape (n_selected,)
            Input row numbers from 0 to `n_rows - 1`, in any order.

        Returns
        -------
        pyarrow.Array of length n_selected
            int64, uint64 or large_string.
        """
        if not self.has_ids:
            raise InputError(f"{self.path} has no ids. Convert it with id_column (--id-column).")
        rows = np.asarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.n_rows:
            raise InputError(f"{self.path} has rows 0 to {self.n_rows - 1:,}, not {rows.min():,} to {rows.max():,}.")
        return StoredIds(self.segments).take(rows)

    @property
    def points(self) -> Any:
        """dask.array.Array of shape (n_rows, n_features): the points in stored order, verified as they are read."""
        return self._concatenate([to_dask_array(segment.points) for segment in self.segments])

    @property
    def rows(self) -> Any:
        """dask.array.Array of shape (n_rows,), int64: the input row number of each row of `points`."""
        pairs = zip(self.segments, self.segment_offsets[:-1], strict=True)
        return self._concatenate(
            [to_dask_array(segment.positions).astype(np.int64) + offset for segment, offset in pairs]
        )

    def cluster(self, label: Any, *, return_ids: bool = False) -> Any:
        """Select the points that have one predicted label. Computing them reads only the chunks that contain them.

        Parameters
        ----------
        label : int, float or str
            One of `classes`.
        return_ids : bool, default=False

        Returns
        -------
        points : dask.array.Array of shape (n_label_rows, n_features)
            In stored order, with the store's `dtype`.
        ids : ndarray of shape (n_label_rows,)
            Only with `return_ids`: the id of each point as in `ids_at`, or its input row number if there are no ids.

        Raises
        ------
        InputError
            If `label` is not in `classes`.
        """
        if label not in self.manifest.label_values:
            raise InputError(f"{self.path} has no label {label!r}. Its labels are in `store.classes`.")
        code = self.manifest.label_values.index(label)
        runs = []
        run_rows = []
        for segment, first_row in zip(self.segments, self.segment_offsets[:-1], strict=True):
            bounds, codes = segment.read_runs()
            for run in np.flatnonzero(codes == code):
                runs.append(to_dask_array(segment.points)[bounds[run] : bounds[run + 1]])
                if return_ids:
                    run_rows.append(first_row + segment.positions[bounds[run] : bounds[run + 1]].astype(np.int64))
        points = self._concatenate(runs)
        if not return_ids:
            return points
        rows = np.concatenate(run_rows)
        return points, self.ids_at(rows) if self.has_ids else rows

    def info(self) -> dict[str, Any]:
        """Describe the store from its manifest, as `lakm info --json` does.

        Returns
        -------
        dict
            JSON-serializable. Its keys are `path`, `format_version`, `rows`, `features`, `dtype`, `bytes` (of the
            points), `segments` (their number), `shards` (the input file names), `classes`, `counts`, `null_labels`
            (rows without a label), `nonfinite_rows` and `has_ids`. A store converted from a table also has the
            columns that were used, such as `feature_columns` and `label_column`.
        """
        return {
            "path": self.path,
            "format_version": self.manifest.format_version,
            "rows": self.n_rows,
            "features": self.n_features,
            "dtype": self.dtype.name,
            "bytes": self._point_bytes,
            "segments": len(self.segments),
            "shards": self.manifest.shards,
            "classes": self.classes.tolist(),
            "counts": self.counts.tolist(),
            "null_labels": self.manifest.null_count,
            "nonfinite_rows": self.manifest.nonfinite_count,
            "has_ids": self.has_ids,
            **self.manifest.table_metadata,
        }

    def summary(self) -> dict[str, str]:
        """Format the main entries of `info` for display.

        Returns
        -------
        dict of str to str
            The text under each heading, as `lakm info` prints it.
        """
        return summarize_store(self.info())

    def verify(self, *, n_jobs: int | None = None, progress: bool | ProgressCallback = True) -> int:
        """Read every chunk and check its size and checksum, and check each array's metadata against the manifest.

        Parameters
        ----------
        n_jobs : int, optional
            The number of threads. By default, one for each available core.
        progress : bool or callable, default=True
            Whether to show a progress bar, or a function that receives each `Progress` event.

        Returns
        -------
        int
            The number of chunks checked.

        Raises
        ------
        StoreError
            Naming the first file that is missing or damaged.
        """
        n_threads = ResourceBudget.from_options(None, n_jobs).get_thread_count(_VERIFY_THREAD_BYTES)
        n_chunks = 0
        with open_progress(progress) as report_progress, ThreadPoolExecutor(n_threads) as pool:
            report_progress(Progress("verify", 0, self.n_rows))
            chunk_counts = pool.map(_verify_segment, self.segments)
            for n_rows_done, chunk_count in zip(self.segment_offsets[1:], chunk_counts, strict=True):
                n_chunks += chunk_count
                report_progress(Progress("verify", n_rows_done, self.n_rows))
        return n_chunks

    @property
    def _point_bytes(self) -> int:
        return self.n_rows * self.n_features * self.dtype.itemsize

    def _render_details_html(self) -> str:
        return render_store_details(self.info())

    def _concatenate(self, arrays: list[Any]) -> Any:
        """Concatenate Dask arrays, with a check on each block, since the store may be replaced before it is read."""
        import dask.array

        result = dask.array.concatenate(arrays)
        return result.map_blocks(partial(_check_block, make_replacement_check(self)), meta=get_meta(result))


def open_store(path: LocationLike, *, storage_options: dict[str, Any] | None = None) -> Store:
    """Open a store that `convert` wrote. Only its manifest is read.

    Parameters
    ----------
    path : str or path-like
        A local path, or an s3://, gs:// or az:// URL.
    storage_options : dict, optional
        The options of s3fs, gcsfs or adlfs for a URL, such as its credentials.

    Returns
    -------
    Store

    Raises
    ------
    StoreError
        If `path` is not a completed store, its manifest is damaged, or its format version is unknown.
    """
    return Store(resolve_location(path, storage_options))


def try_open_store(source: Any, storage_options: dict[str, Any] | None = None) -> Store | None:
    """Return the store that `source` is or names, or None. Raises `StoreError` for an unfinished store."""
    if isinstance(source, Store):
        return source
    paths = list(iter_paths(source)) if is_path_input(source) else []
    if len(paths) != 1 or not is_supported_location(paths[0]):
        return None
    if is_remote_url(str(paths[0])) and has_magic(str(paths[0])):
        return None
    root = resolve_location(paths[0], storage_options)
    return Store(root) if is_store_location(root) else None


def make_replacement_check(store: Store) -> Callable[[], None]:
    """Return a function that raises `StoreError` once `store` has been replaced by another one.

    The chunks of that one would pass their checksums. An append does not count: it leaves the old segments unchanged.
    """
    if not supports_rename(store.location):  # segment names are then unique, so the old chunks go missing
        return lambda: None
    segments_directory = store.location / SEGMENTS_DIRECTORY
    expected_token = _get_metadata_token(segments_directory)

    def check_not_replaced() -> None:
        if _get_metadata_token(segments_directory) != expected_token:
            raise StoreError(f"{store.path} was replaced while it was being read. Run this again.")

    return check_not_replaced


def to_dask_array(array: ChunkedArray) -> Any:
    """Return a Dask array with the same chunks, which verifies each chunk that it reads."""
    import dask.array

    chunk_shape = (array.chunk_rows, *array.shape[1:])
    meta = np.empty((0,) * array.ndim, array.dtype)
    return dask.array.from_array(array, chunk_shape, name=False, fancy=False, meta=meta)


def _get_metadata_token(group: Location) -> Hashable:
    return get_storage(group).get_change_token(group / ZARR_METADATA_FILE)


def _check_block(check: Callable[[], None], block: np.ndarray) -> np.ndarray:
    check()
    return block


def _verify_segment(segment: Segment) -> int:
    """Return the number of chunks verified."""
    n_chunks = 0
    for array, dimension_names in segment.list_arrays():
        metadata_path = array.path / ZARR_METADATA_FILE
        expected_metadata = json.loads(json.dumps(array.make_metadata(dimension_names)))  # tuples become lists
        if read_json(metadata_path) != expected_metadata:
            raise StoreError(f"{metadata_path} disagrees with the manifest. Restore it, or convert again.")
        n_chunks += sum(1 for _ in array.iter_chunks())
    return n_chunks
