"""Fit a model, or plan the fit, without scikit-learn's estimator interface."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lakm_scale.algorithms.method import Solution
from lakm_scale.dataset.label_output import open_label_output
from lakm_scale.dataset.passes import verify_checksums
from lakm_scale.execution.reduction import Reduction
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.atomic_output import check_replaceable
from lakm_scale.io.locations import LocationLike
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.fitting.feature_notes import build_feature_notes
from lakm_scale.pipeline.fitting.fit_job import FitRequest, build_fit_request, open_fit, plan_request
from lakm_scale.pipeline.fitting.planning import Plan
from lakm_scale.pipeline.fitting.problem_setup import ProblemSetup
from lakm_scale.pipeline.inputs import ArrayValidator, get_feature_names, validate_numeric_array
from lakm_scale.pipeline.job_options import DEFAULT_JOB_OPTIONS, JobOptions
from lakm_scale.pipeline.model_io import check_model_replaceable, open_model_output
from lakm_scale.pipeline.parameters import AugmentedParameters, Parameters
from lakm_scale.pipeline.report import build_report
from lakm_scale.store.input_source import DEFAULT_READ_OPTIONS
from lakm_scale.store.label_destination import LabelDestination, open_label_destination
from lakm_scale.store.labels import LabelArray, is_label_directory
from lakm_scale.store.model_labels import FINGERPRINT_KEY, StoreSample, sample_store

type FitCallback = Callable[[FittedModel, ProblemSetup, Solution], None]


def fit_model(
    parameters: Parameters,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    job: JobOptions = DEFAULT_JOB_OPTIONS,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    labels_out: LocationLike | None = None,
    model_out: LocationLike | None = None,
    overwrite: bool = False,
    validate_array: ArrayValidator = validate_numeric_array,
    before_close: FitCallback | None = None,
) -> FittedModel:
    """Find the centers of `X`, and label every row with its nearest center.

    Parameters
    ----------
    parameters : Parameters
        Selects the estimator, its method and their settings.
    X : numeric array-like of shape (n_samples, n_features), store, path or InputSource
    y : array-like of shape (n_samples,), path or InputSource, optional
        The predicted label of each row. Ignored unless `parameters.USES_PREDICTIONS`.
    sample_weight : float array-like of shape (n_samples,), path or InputSource, optional
    job : JobOptions
    read_options : ReadOptions
    labels_out : path, optional
        Write the labels here as a Zarr array. An interrupted fit keeps its checkpoints next to it.
    model_out : path, optional
        Save the model, with its labels, to this directory instead. It holds checkpoints in the same way.
    overwrite : bool, default False
        Whether to replace an existing output of the same kind.
    validate_array : callable
        Validates and converts an `X` that is in memory.
    before_close : callable, optional
        Called with the model, its problem and its solution while the input is still open.

    Returns
    -------
    FittedModel
    """
    request = build_fit_request(
        parameters,
        X,
        y,
        sample_weight,
        job=job,
        read_options=read_options,
        labels_out=labels_out,
        model_out=model_out,
        validate_array=validate_array,
    )
    if request.output is not None and model_out is not None:
        with open_model_output(request.output, overwrite) as model_destination:
            return model_destination.commit_model(_run_fit(request, model_destination, overwrite, before_close))
    with open_label_destination(request.output, overwrite, read_options.storage_options) as destination:
        return _run_fit(request, destination, overwrite, before_close)


def plan_fit(
    parameters: Parameters,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    job: JobOptions = DEFAULT_JOB_OPTIONS,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    labels_out: LocationLike | None = None,
    model_out: LocationLike | None = None,
    overwrite: bool = False,
    validate_array: ArrayValidator = validate_numeric_array,
) -> Plan:
    """Estimate the passes, bytes read, scratch space and memory of `fit_model` with the same arguments.

    It reads no point and writes nothing, and raises every error that the fit would raise before it reads a point.
    """
    request = build_fit_request(
        parameters,
        X,
        y,
        sample_weight,
        job=job,
        read_options=read_options,
        labels_out=labels_out,
        model_out=model_out,
        validate_array=validate_array,
    )
    # A fit makes the same check once it holds the lease of the output, which a dry run must not take.
    if request.output is not None and model_out is not None:
        check_model_replaceable(request.output, overwrite)
    elif request.output is not None:
        check_replaceable(request.output, "label array", is_label_directory, overwrite)
    return plan_request(request)


def _run_fit(
    request: FitRequest, destination: LabelDestination | None, overwrite: bool, before_close: FitCallback | None
) -> FittedModel:
    with open_fit(request, destination) as (setup, destination):
        context = setup.problem.context
        if request.parameters.writes_labels:
            classes = setup.label_mapping.classes
            with open_label_output(context, setup.opened_input, classes, destination, overwrite) as output:
                fingerprint = _compute_input_fingerprint(request, setup)
                solution = setup.method.fit(setup.problem, output)
            labels = output.labels
        else:
            solution = setup.method.fit(setup.problem, None)
            verify_checksums(context, setup.problem.dataset)
            labels = None
            fingerprint = None
        model = _build_model(request, setup, solution, labels, fingerprint)
        if before_close is not None:
            before_close(model, setup, solution)
    return model


def _compute_input_fingerprint(request: FitRequest, setup: ProblemSetup) -> str | None:
    """Return the fingerprint of an input that is a store. A task computes it, since the client opens no chunk."""
    store = request.inputs.points.store
    if store is None:
        return None
    reduction = Reduction.collect(StoreSample.compute_fingerprint, is_checkpointed=False)
    return setup.problem.context.run(reduction, [sample_store(store)])[0]


def _build_model(
    request: FitRequest, setup: ProblemSetup, solution: Solution, labels: LabelArray | None, fingerprint: str | None
) -> FittedModel:
    parameters = request.parameters
    outliers = solution.outliers
    header_names = setup.opened_input.feature_names
    cost = None if solution.labeling is None else solution.labeling.cost
    method_name = parameters.method if isinstance(parameters, AugmentedParameters) else solution.initialization_name
    preprocessing = setup.opened_input.preprocessing
    report = build_report(method_name, setup.opened_input, setup.problem, setup.label_mapping, solution)
    if fingerprint is not None:
        report["input"][FINGERPRINT_KEY] = fingerprint
    feature_names = get_feature_names(request.inputs, setup.opened_input)
    report["notes"] += build_feature_notes(solution.sample, preprocessing, feature_names)
    return FittedModel(
        parameters=parameters,
        centers=solution.centers,
        classes=setup.label_mapping.classes,
        report=report,
        metric=setup.metric_name,
        on_nonfinite=request.job.on_nonfinite,
        preprocessing=preprocessing,
        labels=labels,
        inertia=cost if outliers is None else outliers.inertia,
        alpha=solution.alpha,
        radius=None if outliers is None else outliers.radius,
        n_outliers=None if outliers is None else outliers.row_count,
        header_names=None if header_names is None else np.array(header_names),
    )
