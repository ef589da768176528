"""Open the inputs of a job, validating arrays in memory with scikit-learn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import replace
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.feature_moments import compute_preprocessing
from lakm_scale.dataset.input.descriptor import InputDescriptor, describe_input
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.input.preparation import prepare_input
from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.job_options import DEFAULT_JOB_OPTIONS, JobOptions, open_job_context
from lakm_scale.pipeline.validation import check_feature_names
from lakm_scale.store.input_source import DEFAULT_READ_OPTIONS, InputKind, JobInputs, classify_inputs

# Takes a list, array or data frame, and returns a numeric array of shape (n_samples, n_features) or raises ValueError.
type ArrayValidator = Callable[[Any], Any]

# joblib converts arrays to memmaps, so a memmap with at most this many rows gets NumPy results, as an array does.
_MAX_EAGER_MEMMAP_ROWS = 2**24


class UnlabeledInput(NamedTuple):
    """An open job on rows whose predictions, if they have any, are ignored."""

    context: JobContext
    opened_input: OpenedInput
    dataset: Dataset


def validate_numeric_array(X: Any) -> Any:
    """The default `ArrayValidator`. Paths and stores never reach it, so commands do not import scikit-learn."""
    from sklearn.utils import check_array

    return check_array(X, ensure_all_finite=False, input_name="X")


def describe_inputs(
    context: JobContext, inputs: JobInputs, job: JobOptions, validate_array: ArrayValidator, n_centers: int = 0
) -> InputDescriptor:
    """Validate points that are in memory, and read the headers of the others.

    `n_centers` is the number of centers of a fitted model, which limits the partition size, or 0 for a fit.
    """
    if inputs.points.is_loaded:
        points = inputs.points.value
        if hasattr(points, "columns") and inputs.options.dtype is None:
            from lakm_scale.formats.tabular.arrow_tables import check_integer_columns

            check_integer_columns(points)
        validated_points = validate_array(points)
        if not _has_mask(points):  # validation would strip it
            inputs = inputs.with_points_value(validated_points)
    # Imputation also skips rows: under the cosine metric, those that have no direction.
    return describe_input(context, inputs, skip_nonfinite=job.on_nonfinite != "raise", n_centers=n_centers)


def open_described_input(context: JobContext, descriptor: InputDescriptor) -> OpenedInput:
    """Make the input ready for passes. A stream is converted to a store in scratch space."""
    opened_input = prepare_input(context, descriptor)
    kind = descriptor.inputs.points.kind
    if kind is InputKind.TABLE or (kind is InputKind.MEMORY_MAP and opened_input.n_rows <= _MAX_EAGER_MEMMAP_ROWS):
        return replace(opened_input, in_memory=True)
    return opened_input


def get_feature_names(inputs: JobInputs, opened_input: OpenedInput) -> list[str] | None:
    """Return the feature names of a file's header or of a data frame, or None."""
    if opened_input.feature_names is not None:
        return opened_input.feature_names
    if inputs.points.is_loaded and hasattr(inputs.points.value, "columns"):
        return list(map(str, inputs.points.value.columns))
    return None


def open_input(
    context: JobContext,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    job: JobOptions = DEFAULT_JOB_OPTIONS,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> OpenedInput:
    """Classify, validate and open `X`, `y` and `sample_weight`, which are as for `fit_model`.

    A job that imputes takes one pass here, for the means of the features.
    """
    inputs = classify_inputs(X, y, sample_weight, read_options)
    opened_input = open_described_input(context, describe_inputs(context, inputs, job, validate_numeric_array))
    if not job.imputes:
        return opened_input
    return attach_preprocessing(opened_input, measure_preprocessing(context, opened_input, job, False), job)


def measure_preprocessing(
    context: JobContext, opened_input: OpenedInput, job: JobOptions, standardizes: bool
) -> Preprocessing:
    """Compute the statistics of the features in one pass over `opened_input`, which has no preprocessing yet."""
    dataset = to_unlabeled_dataset(context, opened_input, count_groups=False)
    return compute_preprocessing(context, dataset, standardizes, job.imputes)


def attach_preprocessing(
    opened_input: OpenedInput, preprocessing: Preprocessing | None, job: JobOptions
) -> OpenedInput:
    """Return an input whose datasets apply `preprocessing`, which also imputes if `job` does."""
    if preprocessing is None:
        return opened_input
    return replace(opened_input, preprocessing=preprocessing, imputes=job.imputes)


def open_model_input(
    context: JobContext,
    model: FittedModel,
    inputs: JobInputs,
    job: JobOptions,
    validate_array: ArrayValidator = validate_numeric_array,
) -> OpenedInput:
    """Open `inputs` for passes with the centers of `model`. See `adapt_input_to_model`."""
    descriptor = describe_inputs(context, inputs, job, validate_array, len(model.centers))
    opened_input = open_described_input(context, descriptor)
    return adapt_input_to_model(model, opened_input, get_feature_names(inputs, opened_input), job)


def adapt_input_to_model(
    model: FittedModel, opened_input: OpenedInput, feature_names: list[str] | None, job: JobOptions
) -> OpenedInput:
    """Require the number and the names of the features of `model`, and return an input with its preprocessing."""
    if job.imputes and model.preprocessing is None:
        raise InputError(
            "on_nonfinite='impute' requires the feature means of the fit, and this model has none. Fit with "
            "on_nonfinite='impute' (--on-nonfinite impute), or use on_nonfinite='skip' here."
        )
    if opened_input.n_features != model.n_features:
        raise InputError(
            f"{opened_input.name} has {opened_input.n_features} features, but the model was fitted on "
            f"{model.n_features}."
        )
    check_feature_names(opened_input.name, feature_names, model.feature_names)
    return attach_preprocessing(opened_input, model.preprocessing, job)


def to_unlabeled_dataset(
    context: JobContext, opened_input: OpenedInput, *, normalize: bool = False, count_groups: bool = True
) -> Dataset:
    """Return a dataset in which no row has a prediction. The keywords are those of `OpenedInput.to_dataset`."""
    group_of_code = np.zeros(len(opened_input.labels))
    return opened_input.to_dataset(context, group_of_code, 0, normalize, count_groups)


@contextmanager
def open_unlabeled_dataset(
    X: Any, *, job: JobOptions = DEFAULT_JOB_OPTIONS, read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Iterator[UnlabeledInput]:
    """Start a job on the rows of `X`, with exact row counts and without their predictions."""
    with open_job_context(job) as context:
        opened_input = open_input(context, X, job=job, read_options=read_options)
        yield UnlabeledInput(context, opened_input, to_unlabeled_dataset(context, opened_input))


def _has_mask(points: Any) -> bool:
    return np.ma.isMaskedArray(points) or (isinstance(points, list | tuple) and any(map(np.ma.isMaskedArray, points)))
