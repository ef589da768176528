"""Classify what a user passes as points, labels or weights.

Files are listed and their versions recorded here, once. The overlap check, the readers and the checkpoints all work
from the resulting `InputSource`, and none of them inspects the user's value to decide its kind.
"""

import copy
import os
from dataclasses import dataclass, field
from enum import Enum, auto
from glob import has_magic
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.batches.query_types import is_query, make_repeatable
from lakm_scale.formats.discovery.listing import (
    FileListing,
    ListedPath,
    is_path_input,
    list_column_files,
    list_point_files,
    refers_to_files,
)
from lakm_scale.formats.discovery.option_routing import route_column_options, route_point_options
from lakm_scale.formats.labels.column import WEIGHT_ROLE
from lakm_scale.formats.labels.row_ids import RowIds, get_index_ids, is_frame_or_series
from lakm_scale.formats.objects import get_column_names, has_vector_column, needs_decoding, series_to_table
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.refusals import is_container
from lakm_scale.formats.row_views import flatten_rows
from lakm_scale.io.locations import Location, get_storage, is_supported_location, resolve_location
from lakm_scale.store.input_snapshot import InputSnapshot, snapshot_files, snapshot_store
from lakm_scale.store.model_labels import resolve_model_labels
from lakm_scale.store.reader import Store, try_open_store

DEFAULT_READ_OPTIONS = ReadOptions()
_EMPTY_SNAPSHOT = snapshot_files([])


class InputKind(Enum):
    """Where the values of an input are, which decides how they are read."""

    STORE = auto()  # a `Store`, or its path
    FILES = auto()  # paths, globs, directories or URLs
    MEMORY_MAP = auto()  # a `numpy.memmap`
    DASK_ARRAY = auto()  # also inside an xarray DataArray
    DASK_FRAME = auto()  # a Dask DataFrame or Series
    CHUNKED_ARRAY = auto()  # an open Zarr, h5py or xarray array
    TABLE = auto()  # a table in memory whose column roles are inferred, as those of a file are
    QUERY = auto()  # a Polars LazyFrame, a DuckDB relation, an Arrow dataset or a Hugging Face data set
    IN_MEMORY = auto()  # an array, list, data frame or scalar


@dataclass(frozen=True, eq=False)
class InputSource:
    """Points, labels or weights, classified and listed but not opened.

    Attributes
    ----------
    name : str
        The parameter that received the value, for messages.
    kind : InputKind
    value : object
        What the user passed. For `STORE` it is the opened `Store`, and for `DASK_ARRAY` the bare Dask array.
    options : ReadOptions
    listing : FileListing or None
        The files in shard order, for `FILES`.
    snapshot : InputSnapshot
        The versions of the files or of the store's manifest. It is empty for the other kinds, which have no identity:
        the name of a Dask array outlives a change to its files.
    index : RowIds or None
        The index of a pandas or Dask object.
    column_names : list of str or None
        Those of a data frame that validation has replaced by an array.
    """

    name: str
    kind: InputKind
    value: Any = field(repr=False)
    options: ReadOptions
    snapshot: InputSnapshot = field(default=_EMPTY_SNAPSHOT, repr=False)
    listing: FileListing | None = field(default=None, repr=False)
    index: RowIds | None = field(default=None, repr=False)
    column_names: list[str] | None = field(default=None, repr=False)

    @property
    def store(self) -> Store | None:
        return self.value if self.kind is InputKind.STORE else None

    @property
    def is_dask(self) -> bool:
        return self.kind in (InputKind.DASK_ARRAY, InputKind.DASK_FRAME)

    @property
    def is_loaded(self) -> bool:
        """Whether scikit-learn may validate `value`. It would load any other kind, and it cannot select columns."""
        if self.kind is not InputKind.IN_MEMORY or self.options.selects_columns:
            return False
        return not (needs_decoding(self.value) or is_container(self.value))

    def to_repeatable(self) -> InputSource:
        """Return this input for a job that reads it twice. A query that could reorder its rows then runs only once."""
        if self.kind is not InputKind.QUERY:
            return self
        return copy.replace(self, value=make_repeatable(self.value, is_read_twice=True))

    @property
    def locations(self) -> list[Any]:
        """The inputs for `check_no_overlap`: files and directories, or the object that a file may back."""
        if self.listing is None:
            return [self.value] if self.kind in _FILE_BACKED_KINDS else []
        locations = [location for path in self.listing.paths for location in _get_locations(path, self.options)]
        metadata_locations = (match.file.location for match in self.listing.metadata_matches)
        return [*locations, *filter(None, metadata_locations)]


_FILE_BACKED_KINDS = (InputKind.STORE, InputKind.MEMORY_MAP, InputKind.CHUNKED_ARRAY)


@dataclass(frozen=True)
class JobInputs:
    """The points of a job, with their labels and weights if it has any."""

    points: InputSource
    labels: InputSource | None = None
    weights: InputSource | None = None

    @property
    def options(self) -> ReadOptions:
        return self.points.options

    @property
    def columns(self) -> list[InputSource]:
        """The labels and the weights, where given."""
        return [source for source in (self.labels, self.weights) if source is not None]

    @property
    def locations(self) -> list[Any]:
        return [location for source in (self.points, *self.columns) for location in source.locations]

    def with_points_value(self, value: Any) -> JobInputs:
        """Return these inputs with a validated copy of the points, which keeps the index of the original."""
        if value is self.points.value:
            return self
        column_names = self.points.column_names or get_column_names(self.points.value)
        return copy.replace(self, points=copy.replace(self.points, value=value, column_names=column_names))


def classify_inputs(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    label_name: str = "y",
) -> JobInputs:
    """Classify the arguments of a fit or a conversion. See `classify_points` and `classify_column`.

    If `X` is a table object, `y` may be the name of one of its columns. `label_name` is the parameter that received it.
    """
    is_label_column = _is_column_name(X, y, label_name)
    if is_label_column:
        if options.label_column is not None:
            raise InputError(f"Give the labels once: as {label_name} or as label_column, not both.")
        options = copy.replace(options, label_column=y)
    points = classify_points(X, options)
    if is_label_column and points.kind is InputKind.IN_MEMORY:
        points = copy.replace(points, kind=InputKind.TABLE)
    inputs = JobInputs(
        points,
        None if is_label_column else classify_column(y, label_name, options),
        classify_column(sample_weight, WEIGHT_ROLE, options),
    )
    if any(source.listing is not None or source.index is not None for source in inputs.columns):
        points = points.to_repeatable()  # a join reads the ids separately from the features
    column_listings = [source.listing for source in inputs.columns if source.listing is not None]
    if column_listings:
        points = copy.replace(points, options=route_point_options(points.options, points.listing, column_listings))
    return inputs if points is inputs.points else copy.replace(inputs, points=points)


def _is_column_name(X: Any, values: Any, name: str) -> bool:
    """Return whether `values` names a column of the table `X`. Raise `InputError` if it names no file either."""
    column_names = get_column_names(X) if isinstance(values, str) else None
    if column_names is None or values in column_names:
        return column_names is not None
    if not any(character in values for character in "./*#~") and not os.path.exists(values):
        raise InputError(
            f"{name}={values!r} is neither a file nor a column of X, which has {format_name_list(column_names)}."
        )
    return False


def classify_points(X: Any, options: ReadOptions = DEFAULT_READ_OPTIONS) -> InputSource:
    """Classify points, list their files and record the versions of those. No header is opened.

    Parameters
    ----------
    X : store, path, glob, URL, a list of those, array-like of shape (n_samples, n_features), or InputSource
        An `InputSource` is returned as it is.
    options : ReadOptions
    """
    if isinstance(X, InputSource):
        return X
    if type(X) is np.ndarray and X.dtype.kind in "fiu":  # the most common input needs none of the tests below
        return InputSource("X", InputKind.IN_MEMORY, X, options)
    store = try_open_store(X, options.storage_options)
    if store is not None:
        return InputSource("X", InputKind.STORE, store, options, snapshot_store(store))
    if is_path_input(X):
        listing = list_point_files(X, options)
        return InputSource("X", InputKind.FILES, X, options, _snapshot_listing(listing), listing)
    if is_query(X):
        return InputSource("X", InputKind.QUERY, make_repeatable(X, is_read_twice=False), options)
    source = _classify_object(series_to_table(X), "X", options)
    if source.kind is InputKind.DASK_ARRAY:
        return copy.replace(source, value=flatten_rows(source.value))
    if source.kind is InputKind.IN_MEMORY and not is_container(X) and has_vector_column(source.value):
        return copy.replace(source, kind=InputKind.TABLE)
    return source


def classify_column(values: Any, name: str, options: ReadOptions = DEFAULT_READ_OPTIONS) -> InputSource | None:
    """Classify labels or weights as `classify_points` does points. Returns None if `values` is None.

    Parameters
    ----------
    values : path, glob, URL, a list of those, array-like of shape (n_samples,), InputSource or None
        A path may end in `#NAME` to select a column.
    name : str
        The parameter that received `values`, for messages.
    options : ReadOptions
        Those of `get_label_options` apply, and `format` if the suffix of a file names none.
    """
    if values is None or isinstance(values, InputSource):
        return values
    if name != WEIGHT_ROLE:
        values = resolve_model_labels(values, options.storage_options)
    if refers_to_files(values):
        listing = list_column_files(values, options, is_weights=name == WEIGHT_ROLE)
        options = route_column_options(options, listing)
        return InputSource(name, InputKind.FILES, values, options, _snapshot_listing(listing), listing)
    return _classify_object(values, name, options)


def _snapshot_listing(listing: FileListing) -> InputSnapshot:
    return snapshot_files([*listing.matches, *listing.metadata_matches], [path.selector for path in listing.paths])


def _classify_object(value: Any, name: str, options: ReadOptions) -> InputSource:
    """Test attributes rather than types, so that no library is imported only to rule it out."""
    if is_container(value):
        return InputSource(name, InputKind.IN_MEMORY, value, options)
    if is_frame_or_series(value):
        kind = InputKind.DASK_FRAME if hasattr(value, "npartitions") else InputKind.IN_MEMORY
        return InputSource(name, kind, value, options, index=get_index_ids(value, name))
    if hasattr(value, "coords") and hasattr(value, "chunks") and value.chunks is not None:  # xarray
        value = value.data
    if hasattr(value, "numblocks"):
        kind = InputKind.DASK_ARRAY
    elif hasattr(value, "chunks"):
        kind = InputKind.CHUNKED_ARRAY
    else:
        kind = InputKind.MEMORY_MAP if isinstance(value, np.memmap) else InputKind.IN_MEMORY
    return InputSource(name, kind, value, options)


def _get_locations(listed: ListedPath, options: ReadOptions) -> list[Location]:
    """Return the file or directory that `listed` names, or each one that it matched as a glob."""
    if not is_supported_location(listed.path):  # no output can be written under its protocol
        return []
    location = resolve_location(listed.path, options.storage_options)
    storage = get_storage(location)
    pattern = storage.get_path(location)
    if not has_magic(pattern) or location.exists():
        return [location]
    paths = dict.fromkeys(_find_glob_match(match.file.path, pattern) for match in listed.matches)
    return [storage.get_location(path) for path in paths]


def _find_glob_match(file_name: str, pattern: str) -> str:
    """Return the outermost directory of `file_name` that matches `pattern`, or else `file_name` itself."""
    components = file_name.split("/")
    min_depth = sum(component != "**" for component in pattern.split("/"))
    directories = ("/".join(components[:depth]) for depth in range(min_depth, len(components)))
    return next((name for name in directories if PurePosixPath(name).full_match(pattern)), file_name)
