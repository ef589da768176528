"""Load given centers, with their classes, metric and feature names: as the `init` parameter, or as a model."""

import os
import re
from contextlib import suppress
from copy import replace
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.registry import get_objective
from lakm_scale.errors import InputError
from lakm_scale.formats.labels.encoding import encode_labels, to_label_array
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.locations import Location, resolve_location
from lakm_scale.kernels.distances.row_distances import normalize_rows
from lakm_scale.limits import MAX_CLUSTERS
from lakm_scale.pipeline.fitted_model import FittedModel, as_fitted_model
from lakm_scale.pipeline.model_io import CENTERS_FILE, REPORT_FILE, read_model
from lakm_scale.pipeline.parameters import DEFAULT_METRIC, AugmentedParameters, Parameters
from lakm_scale.pipeline.report import Report

_LABEL_COLUMN = "label"  # as `export` names it in a table of centers
_FORMULA_ESCAPE = re.compile(r"^'(?=\s*[=+\-@])")  # the apostrophe that `export` puts before a formula
_BATCH_ROWS = 2**8  # small, because a row of centers may be wide


class InitialCenters(NamedTuple):
    """What `init` specifies. A plain array has centers alone, and is paired with the labels by position."""

    centers: np.ndarray  # float64, (n_centers, n_features)
    classes: np.ndarray | None = None  # (n_centers,): the label of each center
    metric: str | None = None
    column_names: np.ndarray | None = None  # (n_features,)
    standardizes: bool = False  # whether they come from a standardized model; they are in the input's units anyway


def load_initial_centers(
    init: Any, n_features: int, storage_options: dict[str, Any] | None = None
) -> InitialCenters | None:
    """Read and validate `init`: an array, a file of centers, a fitted estimator, or the directory of a saved model."""
    if init is None:
        return None
    if isinstance(init, str) and init in ("k-means++", "random"):
        raise InputError(f"init takes earlier centers, got {init!r}. Omit it, and the fit chooses initial centers.")
    return _check_values(_read_centers(init, storage_options), "init", n_features)


def build_model_from_centers(
    parameters: Parameters, centers: Any, classes: Any = None, storage_options: dict[str, Any] | None = None
) -> FittedModel:
    """Return a model that predicts with `centers`, without a fit.

    Parameters
    ----------
    parameters : Parameters
        Of a learning-augmented estimator. Its `n_clusters` and a `metric` of "auto" are replaced.
    centers : array of shape (n_clusters, n_features), path, or anything else that `init` accepts
        Under the cosine metric they are normalized.
    classes : array-like of shape (n_clusters,), optional
        Distinct labels. By default those that come with `centers`, or else their indices.
    """
    if not isinstance(parameters, AugmentedParameters):
        raise InputError(
            f"{parameters.ESTIMATOR_NAME} needs a fit for its outlier radius. Use LearningAugmentedKMeans.from_centers."
        )
    parameters.validate()
    initial = _check_values(_read_centers(centers, storage_options), "centers", None)
    n_clusters = len(initial.centers)
    if initial.standardizes or parameters.standardize is True:
        raise InputError("Centers alone lack the scaling of standardize=True. Load the saved model, or fit with init.")
    if n_clusters > MAX_CLUSTERS:
        raise InputError(f"centers has {n_clusters:,} rows; the limit is {MAX_CLUSTERS:,}.")
    metric = initial.metric or DEFAULT_METRIC if parameters.metric == "auto" else parameters.metric
    values = initial.centers
    if get_objective(parameters.FAMILY, metric).is_spherical:
        values, zero_rows = normalize_rows(values)
        if len(zero_rows):
            raise InputError(f"centers: center {zero_rows[0]} is all zero, so has no direction. Remove it.")
    is_path = isinstance(centers, str | os.PathLike)
    return FittedModel(
        parameters=replace(parameters, n_clusters=n_clusters, metric=metric),
        centers=values,
        classes=_check_classes(initial.classes if classes is None else classes, n_clusters),
        report=Report(),
        metric=metric,
        header_names=initial.column_names,
        directory=str(resolve_location(centers, storage_options)) if is_path else None,
    )


def _check_classes(classes: Any, n_clusters: int) -> np.ndarray:
    if classes is None:
        return np.arange(n_clusters)
    if np.shape(classes) != (n_clusters,):
        raise InputError(
            f"classes must have one label for each center, shape ({n_clusters},), got {np.shape(classes)}."
        )
    encoded = encode_labels(np.asarray(classes))
    if len(np.unique(encoded.codes)) < n_clusters or encoded.codes.max() >= len(encoded.values):
        raise InputError("classes must give each center a distinct label, and none may be null.")
    return to_label_array(encoded.values[encoded.codes].tolist())


def _read_centers(init: Any, storage_options: dict[str, Any] | None) -> InitialCenters:
    if isinstance(init, str | os.PathLike):
        initial = _read_path(os.fspath(init), storage_options)
    elif (model := as_fitted_model(init)) is not None:
        initial = _get_model_centers(model)
    elif hasattr(init, "cluster_centers_"):  # an estimator of another library, such as scikit-learn's KMeans
        column_names = getattr(init, "feature_names_in_", None)
        initial = InitialCenters(np.asarray(init.cluster_centers_), getattr(init, "classes_", None), None, column_names)
    else:
        initial = InitialCenters(np.array(init))
    return initial


def _check_values(initial: InitialCenters, name: str, n_features: int | None) -> InitialCenters:
    """Require finite numbers with `n_features` columns, if that is given. `name` is the parameter, for errors."""
    centers = initial.centers
    is_matrix = centers.ndim == 2 and centers.size > 0 and centers.dtype.kind in "fiu"
    if not is_matrix or n_features not in (None, centers.shape[1]):
        raise InputError(
            f"{name} must be numbers of shape (n_clusters, {n_features or 'n_features'}), got shape {centers.shape}."
        )
    if not np.isfinite(centers).all():
        raise InputError(f"{name}: center {np.isfinite(centers).all(axis=1).argmin()} contains NaN or infinity.")
    return initial._replace(centers=centers.astype(np.float64, order="C"))


def check_centers(init: Any, n_features: int, storage_options: dict[str, Any] | None = None) -> np.ndarray | None:
    """Return only the centers of `load_initial_centers`: float64, of shape (n_centers, n_features)."""
    initial = load_initial_centers(init, n_features, storage_options)
    return None if initial is None else initial.centers


def find_saved_centers(directory: Any, storage_options: dict[str, Any] | None) -> Location | None:
    """Return the file of centers, if `directory` is the path or URL of a directory that contains one."""
    if not isinstance(directory, str | os.PathLike):
        return None
    with suppress(InputError):  # it may still be a URL or a pattern that a reader accepts
        centers_file = resolve_location(directory, storage_options) / CENTERS_FILE
        if centers_file.is_file():
            return centers_file
    return None


def list_init_locations(init: Any) -> list[Any]:
    """Return the files that `init` refers to, as inputs for `check_no_overlap`."""
    model = as_fitted_model(init)
    return [init] if model is None else model.list_locations()


def _get_model_centers(model: FittedModel) -> InitialCenters:
    return InitialCenters(model.user_centers, model.classes, model.metric, model.feature_names, model.standardizes)


def _read_path(path: str, storage_options: dict[str, Any] | None) -> InitialCenters:
    directory = None
    with suppress(InputError):  # it may still be a URL or a pattern that a reader accepts
        directory = resolve_location(path, storage_options)
    if directory is not None and (directory / REPORT_FILE).is_file():
        return _get_model_centers(read_model(directory))
    if directory is not None and (directory / CENTERS_FILE).is_file():  # the output of `lakm corrupt`
        path = str(directory / CENTERS_FILE)
    return _read_table(path, storage_options)


def _read_table(path: str, storage_options: dict[str, Any] | None) -> InitialCenters:
    """Read a small file of any format into memory. Every column is a feature but `label`, which holds the classes."""
    options = ReadOptions(columns="all", storage_options=storage_options)
    readers = open_readers(path, options)
    has_classes = _LABEL_COLUMN in readers[0].get_table_metadata()["feature_columns"]
    if has_classes:
        readers = open_readers(path, replace(options, label_column=_LABEL_COLUMN))
    batches = [batch for reader in readers for batch in reader.iter_batches(_BATCH_ROWS)]
    centers = np.concatenate([np.empty((0, readers[0].n_features)), *(batch.points for batch in batches)])
    if not has_classes:
        return InitialCenters(centers)
    classes = []
    for batch in batches:
        encoded_labels = encode_labels(batch.labels)
        values = [*encoded_labels.values.tolist(), None]
        classes += [values[code] for code in encoded_labels.codes]
    if None in classes or len(set(classes)) < len(classes):
        raise InputError(
            f"{path}: column {_LABEL_COLUMN!r} must give each center a distinct label. Correct or drop it."
        )
    classes = [_FORMULA_ESCAPE.sub("", label) if isinstance(label, str) else label for label in classes]
    return InitialCenters(centers, to_label_array(classes))
