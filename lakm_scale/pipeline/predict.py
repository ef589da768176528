"""Apply a fitted model to rows: their labels, their distances to the centers, and their cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.augmented import get_cost_scale
from lakm_scale.algorithms.common.assignment import (
    AssignmentRequest,
    AssignmentResult,
    assign_dataset,
    estimate_assignment,
)
from lakm_scale.algorithms.method import KMEANS
from lakm_scale.dataset.distance_matrix import compute_distance_matrix
from lakm_scale.dataset.label_output import open_label_output
from lakm_scale.errors import InputError
from lakm_scale.execution.memory_advice import require_memory
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.atomic_output import check_file_replaceable
from lakm_scale.io.locations import LocationLike, resolve_location
from lakm_scale.kernels.accumulators.costs import select_cost_accumulator
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.inputs import (
    ArrayValidator,
    UnlabeledInput,
    open_model_input,
    to_unlabeled_dataset,
    validate_numeric_array,
)
from lakm_scale.pipeline.job_options import DEFAULT_JOB_OPTIONS, JobOptions, open_job_context
from lakm_scale.pipeline.parameters import OutlierParameters
from lakm_scale.store.export import LABEL_SUFFIXES, export_labels
from lakm_scale.store.input_source import DEFAULT_READ_OPTIONS, JobInputs, classify_inputs
from lakm_scale.store.labels import LabelArray
from lakm_scale.store.path_overlap import check_no_overlap

_LABEL_FILE_SUFFIXES = tuple(suffix for suffix in LABEL_SUFFIXES if suffix != ".zarr")


class Prediction(NamedTuple):
    labels: LabelArray  # in input order; -1 for a skipped row or an outlier
    sizes: np.ndarray  # (n_clusters,): the rows of each cluster. Undefined if `compute_sizes` was False
    recall: float | None = None  # the measured fraction of exact labels; None if the search was exact


def predict_labels(
    model: FittedModel,
    X: Any,
    *,
    seeds: Any = None,
    job: JobOptions = DEFAULT_JOB_OPTIONS,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    labels_out: LocationLike | None = None,
    overwrite: bool = False,
    compute_sizes: bool = True,
    validate_array: ArrayValidator = validate_numeric_array,
) -> Prediction:
    """Label each row with the class of its nearest center.

    Parameters
    ----------
    model : FittedModel
    X : numeric array-like of shape (n_samples, n_features), store, path or InputSource
    seeds : labels as for `fit_model`, optional
        A guess of each row's class, which speeds up an approximate search. By default a store's own labels.
    job : JobOptions
    read_options : ReadOptions
    labels_out : path, optional
        Write the labels here as a Zarr array. By default they are in memory or in scratch space.
    overwrite : bool, default False
        Whether to replace an existing label array at `labels_out`.
    compute_sizes : bool, default True
        Whether to count the rows of each cluster.
    validate_array : callable
        Validates and converts an `X` that is in memory.
    """
    inputs = classify_seeded_inputs(model, X, seeds, read_options)
    if labels_out is not None:
        check_output_overlap(labels_out, model, inputs)
    with (
        open_rows(model, inputs, job, validate_array) as rows,
        open_label_output(rows.context, rows.opened_input, model.classes, labels_out, overwrite) as output,
        rows.context.profile_phase("predict"),
    ):
        label_writer = output.create_writer()
        request = AssignmentRequest(label_writer, compute_sums=False, compute_sizes=compute_sizes)
        if model.parameters.FAMILY == KMEANS:
            result = _assign_rows(model, rows, request)
            sizes = result.sizes
            recall = result.recall
        else:
            sizes = model.objective.write_labels(
                rows.context, rows.dataset, model.centers, request, model.outlier_radius
            )
            recall = None
        output.select_writer(label_writer)
    return Prediction(output.labels, sizes, recall)


def write_predictions(
    model: FittedModel,
    X: Any,
    path: str,
    *,
    seeds: Any = None,
    job: JobOptions,
    read_options: ReadOptions,
    overwrite: bool,
) -> Prediction:
    """Run `predict_labels`, and write a file in the format of the suffix of `path`, or otherwise a Zarr array."""
    location = resolve_location(path, read_options.storage_options)
    if not path.lower().endswith(_LABEL_FILE_SUFFIXES):
        return predict_labels(
            model, X, seeds=seeds, job=job, read_options=read_options, labels_out=location, overwrite=overwrite
        )
    inputs = classify_seeded_inputs(model, X, seeds, read_options)
    check_output_overlap(location, model, inputs)
    check_file_replaceable(location, overwrite)
    prediction = predict_labels(model, inputs.points, seeds=seeds, job=job, read_options=read_options)
    export_labels(prediction.labels, location, overwrite)
    return prediction


def compute_distances(
    model: FittedModel,
    X: Any,
    *,
    job: JobOptions = DEFAULT_JOB_OPTIONS,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    validate_array: ArrayValidator = validate_numeric_array,
) -> Any:
    """Return the distance from each row to each center, under the model's metric. Arguments are as in `predict_labels`.

    The result has shape (n_samples, n_clusters). It is a NumPy array if `X` is in memory, and otherwise a Dask array.
    """
    inputs = classify_inputs(X, options=read_options)
    with open_rows(model, inputs, job, validate_array) as (context, opened_input, dataset):
        distance_factory = model.objective.distance_factory
        is_lazy = not opened_input.in_memory
        return compute_distance_matrix(context, dataset, distance_factory, model.centers, is_lazy)


def compute_cost(
    model: FittedModel,
    X: Any,
    sample_weight: Any = None,
    *,
    job: JobOptions = DEFAULT_JOB_OPTIONS,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    validate_array: ArrayValidator = validate_numeric_array,
) -> float:
    """Return the exact cost of `X` under the model's objective, without its `n_outliers` farthest rows.

    With `assignment="approximate"` it is the exact cost of the approximate labels.
    `sample_weight` has shape (n_samples,). The other arguments are as in `predict_labels`.
    """
    parameters = model.parameters
    n_outliers = parameters.get_outlier_limit() if isinstance(parameters, OutlierParameters) else 0
    inputs = classify_inputs(X, None, sample_weight, read_options)
    with open_rows(model, inputs, job, validate_array) as rows, rows.context.profile_phase("score"):
        if parameters.FAMILY != KMEANS:
            return model.objective.compute_cost(rows.context, rows.dataset, model.centers, n_outliers)
        request = AssignmentRequest(make_accumulator=select_cost_accumulator(*model.centers.shape))
        return get_cost_scale(model.objective.is_spherical) * _assign_rows(model, rows, request).totals.cost


def classify_seeded_inputs(model: FittedModel, X: Any, seeds: Any, read_options: ReadOptions) -> JobInputs:
    """Classify `X` with `seeds` as its labels. Raises `InputError` if the model's search would not use them."""
    if seeds is not None and model.parameters.get_target_recall() is None:
        raise InputError(
            "seeds (--seeds) only speed up an approximate search. Omit them, or use LearningAugmentedKMeans with "
            "assignment='approximate' (--assignment approximate)."
        )
    return classify_inputs(X, seeds, options=read_options)


def _assign_rows(model: FittedModel, rows: UnlabeledInput, request: AssignmentRequest) -> AssignmentResult:
    """Run the assignment pass of a k-means model."""
    request = request._replace(target_recall=model.parameters.get_target_recall())
    n_clusters = len(model.centers)
    if COST_MODEL.estimate_index_bytes(n_clusters, model.n_features) or request.target_recall is not None:
        require_memory(
            rows.context, lambda context: [estimate_assignment(context, rows.dataset, n_clusters, request, "predict")]
        )
    return assign_dataset(rows.context, rows.dataset, model.centers, request)


def _find_class_indices(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index in `classes` of each label, or `len(classes)`. A text file does not distinguish 7 from "7"."""
    if "U" in (labels.dtype.kind, classes.dtype.kind):
        labels = labels.astype(str)
        classes = classes.astype(str)
    order = np.argsort(classes)
    indices = order[np.searchsorted(classes, labels, sorter=order).clip(max=len(classes) - 1)]
    return np.where(classes[indices] == labels, indices, len(classes))


def check_output_overlap(output: LocationLike, model: FittedModel, inputs: JobInputs) -> None:
    """Raise `InputError` if writing `output` would change the inputs or the model."""
    check_no_overlap([output], [*inputs.locations, *model.list_locations()], inputs.options.storage_options)


@contextmanager
def open_rows(
    model: FittedModel, inputs: JobInputs, job: JobOptions, validate_array: ArrayValidator
) -> Iterator[UnlabeledInput]:
    """Start a job on `inputs`. For an approximate search, the groups of the dataset are the seeds: center indices."""
    with open_job_context(job) as context:
        opened_input = open_model_input(context, model, inputs, job, validate_array)
        normalize = model.objective.is_spherical
        if len(opened_input.labels) and model.parameters.get_target_recall() is not None:
            seed_of_code = _find_class_indices(opened_input.labels, model.classes)
            dataset = opened_input.to_dataset(context, seed_of_code, len(model.classes), normalize, count_groups=False)
        else:
            dataset = to_unlabeled_dataset(context, opened_input, normalize=normalize, count_groups=False)
        yield UnlabeledInput(context, opened_input, dataset)
