"""Save and read a model directory: `centers.npy`, `report.json` and optionally `labels.zarr`. Nothing is pickled.

`centers.npy` is in the units of the input. Scaling it again would not restore every bit of the centers that labeled the
rows, so a standardized model also has those, in `standardized_centers.npy`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from dataclasses import fields
from functools import cached_property
from typing import Any, cast

import numpy as np
from crc32c import crc32c

from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.errors import StoreError
from lakm_scale.formats.labels.encoding import to_label_array
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.atomic_output import check_replaceable, open_output_transaction
from lakm_scale.io.locations import Location, copy_files, list_file_sizes, list_names, write_atomically
from lakm_scale.io.npy_buffers import encode_npy
from lakm_scale.io.transactions.base import describe_unfinished_output
from lakm_scale.io.transactions.publication import read_published
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.parameters import DEFAULT_METRIC, PARAMETER_CLASSES
from lakm_scale.pipeline.report import HTML_REPORT_FILE, Report, is_html_report
from lakm_scale.store import model_labels
from lakm_scale.store.chunked_array import read_json, write_json
from lakm_scale.store.label_destination import TransactionDestination
from lakm_scale.store.labels import is_label_directory, read_labels, set_content_id
from lakm_scale.store.path_overlap import check_no_overlap, contains_location

# A model has the lowest version that describes it, so that an earlier release reads it correctly or refuses it.
_BASE_VERSION = 1
MODEL_VERSION = 2  # adds preprocessing, and the parameters that are not in `_BASE_PARAMETERS`
_BASE_PARAMETERS = frozenset(
    {"alpha", "compute_labels", "eps", "extra_centers", "method", "metric", "n_candidates", "n_clusters"}
    | {"n_outliers", "on_nonfinite", "radius", "random_state", "refine", "sample_size", "tol", "unlabeled"}
)
CENTERS_FILE = "centers.npy"
STANDARDIZED_CENTERS_FILE = "standardized_centers.npy"
LABELS_DIRECTORY = model_labels.LABELS_DIRECTORY
REPORT_FILE = model_labels.REPORT_FILE
_OUTPUT_KIND = "saved model"


class ModelDestination(TransactionDestination):
    """The open transaction of a model directory. A fit writes its labels and its checkpoints through it."""

    @cached_property
    def model_directory(self) -> Location:
        """The temporary directory that `commit_model` moves to the target."""
        if self.work_directory is None:
            self.begin(None)
        return cast(Location, self.transaction.create_private_directory())

    def commit(self, labels: Location) -> Location:
        """Link or copy `labels` into the model. They are not moved, so the fit stays resumable until `commit_model`."""
        set_content_id(labels)
        copy_files(labels, self.model_directory / LABELS_DIRECTORY, list_file_sizes(labels))
        return self.model_directory / LABELS_DIRECTORY

    def commit_model(self, model: FittedModel) -> FittedModel:
        """Write the centers and the report, and move the directory to the target atomically.

        Returns `model`, with its labels reopened at the target if their directory has just been moved or replaced.
        """
        directory = self.model_directory
        target = self.transaction.target
        stored_model = replace(model, centers=np.ascontiguousarray(model.centers, np.float64))
        write_atomically(directory / CENTERS_FILE, *encode_npy(stored_model.user_centers))
        if model.standardizes:
            write_atomically(directory / STANDARDIZED_CENTERS_FILE, *encode_npy(stored_model.centers))
        write_json(directory / REPORT_FILE, model_to_json(stored_model))
        check_model_replaceable(target, self._overwrite)
        self.transaction.commit(directory)
        labels_location = model.labels_location
        if labels_location is not None and any(
            contains_location(parent, labels_location) for parent in (directory, target)
        ):
            return replace(model, labels=read_labels(target / LABELS_DIRECTORY))
        return model


@contextmanager
def open_model_output(target: Location, overwrite: bool) -> Iterator[ModelDestination]:
    """Take the lease of `target`. It is unchanged unless the block calls `ModelDestination.commit_model`."""
    with open_output_transaction(target, _OUTPUT_KIND) as transaction:
        check_model_replaceable(transaction.target, overwrite)
        yield ModelDestination(transaction, overwrite)


def check_model_replaceable(target: Location, overwrite: bool) -> None:
    """Raise `InputError` if `target` exists, unless `overwrite` is set and it contains only a saved model."""
    check_replaceable(target, _OUTPUT_KIND, _contains_only_model, overwrite)


def save_model(model: FittedModel, target: Location, overwrite: bool = False) -> FittedModel:
    """Write `model` to the directory `target`, atomically.

    Use the returned model from here on: saving a model over its own directory replaces the labels that it reads.
    """
    check_no_overlap([target], [model.report.get("input", {}).get("store")])
    with open_model_output(target, overwrite) as destination:
        if model.labels is not None:
            model.labels.save(destination.model_directory / LABELS_DIRECTORY, model.classes)
        return destination.commit_model(model)


def read_model(directory: Location) -> FittedModel:
    """Read the directory that `save_model` or `lakm fit` wrote. Raises `StoreError` if it is missing or corrupt."""
    return replace(read_published(directory, REPORT_FILE, _read_model_files), directory=str(directory))


def model_to_json(model: FittedModel) -> dict[str, Any]:
    """Return the contents of `report.json`. The keys are a stored format: changing one needs a new `MODEL_VERSION`."""
    parameters = _get_stored_parameters(model)
    optional_attributes = {
        "inertia_": model.inertia,
        "radius_": model.radius,
        "n_outliers_": model.n_outliers,
        "columns_in_": model.header_names,
        "feature_names_in_": model.frame_names,
    }
    attributes = {"classes_": model.classes, "n_features_in_": model.n_features}
    attributes |= {key: value for key, value in optional_attributes.items() if value is not None}
    if model.parameters.USES_PREDICTIONS:
        parameters["metric"] = model.metric
        attributes |= {"alpha_": model.alpha, "metric_": model.metric}
    is_base_version = model.preprocessing is None and parameters.keys() <= _BASE_PARAMETERS
    record = {
        "version": _BASE_VERSION if is_base_version else MODEL_VERSION,
        "estimator": model.parameters.ESTIMATOR_NAME,
        "parameters": dict(sorted(parameters.items())),
        "attributes": {key: np.asarray(value).tolist() for key, value in attributes.items()},
        "centers_checksum": crc32c(model.user_centers.data),
    }
    if model.preprocessing is not None:
        record["preprocessing"] = model.preprocessing.to_json()
    return model.report.to_json() | {"model": record}


def _get_stored_parameters(model: FittedModel) -> dict[str, Any]:
    """Omit the parameters that version 1 lacks while they have their default, since its readers reject their names."""
    parameters = model.parameters.to_json() | {"on_nonfinite": model.on_nonfinite}
    parameters.pop("standardize", None)
    defaults = {field.name: field.default for field in fields(model.parameters)}
    stored = {name: value for name, value in parameters.items() if name in _BASE_PARAMETERS or value != defaults[name]}
    return stored | {"standardize": True} if model.standardizes else stored


def model_from_json(document: dict[str, Any], centers: np.ndarray) -> FittedModel:
    """Invert `model_to_json`, except for the labels. `centers` is the value of `FittedModel.centers`."""
    record = document["model"]
    attributes = record["attributes"]
    parameters = dict(record["parameters"])
    on_nonfinite = parameters.pop("on_nonfinite", "raise")
    header_names = attributes.get("columns_in_")
    frame_names = attributes.get("feature_names_in_")
    return FittedModel(
        parameters=PARAMETER_CLASSES[record["estimator"]](**parameters),
        centers=centers,
        classes=to_label_array(attributes["classes_"]),
        report=Report.from_json({key: value for key, value in document.items() if key != "model"}),
        metric=parameters.get("metric", DEFAULT_METRIC),
        on_nonfinite=on_nonfinite,
        preprocessing=Preprocessing.from_json(record["preprocessing"]) if "preprocessing" in record else None,
        inertia=attributes.get("inertia_"),
        alpha=attributes.get("alpha_"),
        radius=attributes.get("radius_"),
        n_outliers=attributes.get("n_outliers_"),
        header_names=None if header_names is None else np.array(header_names),
        frame_names=None if frame_names is None else np.array(frame_names, object),
    )


def _read_model_files(directory: Location) -> FittedModel:
    report_path = directory / REPORT_FILE
    if not report_path.is_file():
        remedy = describe_unfinished_output(directory) or " Pass the --out directory of `lakm fit`."
        raise StoreError(f"{directory} is not a saved model: it has no {REPORT_FILE}.{remedy}")
    document = read_json(report_path)
    try:
        record = document["model"]
        if record["version"] not in (_BASE_VERSION, MODEL_VERSION) or record["estimator"] not in PARAMETER_CLASSES:
            raise StoreError(f"{directory} was saved by another release, in an unknown format. Upgrade lakm_scale.")
        model = model_from_json(document, _read_centers(directory / CENTERS_FILE))
        expected_shape = (len(model.classes), record["attributes"]["n_features_in_"])
        if crc32c(model.centers.data) != record["centers_checksum"] or model.centers.shape != expected_shape:
            raise StoreError(
                f"{directory / CENTERS_FILE} is damaged or was changed. To start from other centers, pass init."
            )
        if model.preprocessing is not None:
            model = _read_preprocessed_centers(directory, model)
    except (KeyError, TypeError, AttributeError) as error:
        raise StoreError(f"{report_path} does not describe a saved model ({error!r}). Fit it again.") from None
    if (directory / LABELS_DIRECTORY).exists():
        return replace(model, labels=read_labels(directory / LABELS_DIRECTORY))
    return model


def _read_preprocessed_centers(directory: Location, model: FittedModel) -> FittedModel:
    """Replace the verified user centers that `model` holds. Restoring them also verifies the scaling."""
    assert model.preprocessing is not None
    centers = _read_centers(directory / STANDARDIZED_CENTERS_FILE) if model.standardizes else model.centers
    feature_shapes = {model.preprocessing.means.shape, model.preprocessing.factors.shape, centers.shape[1:]}
    if feature_shapes != {(model.n_features,)} or not np.array_equal(model.restore_units(centers), model.centers):
        raise StoreError(f"The preprocessing of {directory} does not match its {CENTERS_FILE}. Fit it again.")
    return replace(model, centers=centers)


def _read_centers(path: Location) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False), order="C")
    except AccessError:
        raise
    except (ValueError, OSError, MemoryError) as error:
        raise StoreError(f"{path} is missing or damaged ({error}). Fit it again.") from None


def _contains_only_model(directory: Any) -> bool:
    required_names = {CENTERS_FILE, REPORT_FILE}
    allowed_names = required_names | {LABELS_DIRECTORY, STANDARDIZED_CENTERS_FILE}
    if is_html_report(directory / HTML_REPORT_FILE):
        allowed_names.add(HTML_REPORT_FILE)
    if not required_names <= list_names(directory) <= allowed_names:
        return False
    labels = directory / LABELS_DIRECTORY
    return "model" in read_json(directory / REPORT_FILE) and (not labels.exists() or is_label_directory(labels))
