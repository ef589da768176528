"""Build and validate the `FitProblem` of an input. Plans and fits both use this, so they raise the same errors."""

from copy import replace
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.method import Method
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.registry import get_metric_names
from lakm_scale.algorithms.sizes.method import add_size_limits
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.pipeline.fitting.cluster_count import add_clusters, count_target_clusters
from lakm_scale.pipeline.fitting.predicted_labels import LabelMapping, build_label_mapping, match_by_class
from lakm_scale.pipeline.initial_centers import InitialCenters, load_initial_centers
from lakm_scale.pipeline.inputs import to_unlabeled_dataset
from lakm_scale.pipeline.parameters import DEFAULT_METRIC, AugmentedParameters, OutlierParameters, Parameters
from lakm_scale.pipeline.validation import check_count, check_feature_names


class ProblemSetup(NamedTuple):
    """A problem, the method that solves it, and the meaning of its clusters."""

    opened_input: OpenedInput
    label_mapping: LabelMapping
    problem: FitProblem
    method: Method
    metric_name: str

    def with_dataset(self, dataset: Dataset) -> ProblemSetup:
        return self._replace(problem=replace(self.problem, dataset=dataset))


def set_up_problem(
    parameters: Parameters,
    context: JobContext,
    opened_input: OpenedInput,
    feature_names: list[str] | None,
    rng: np.random.Generator,
) -> ProblemSetup:
    """Build the problem without reading a point. Its group counts therefore ignore weights and skipped rows.

    If the fit needs preprocessing and `opened_input` has none yet, the result has a placeholder for it.
    """
    if isinstance(parameters, AugmentedParameters):
        return _set_up_augmented_problem(parameters, context, opened_input, feature_names, rng)
    assert isinstance(parameters, OutlierParameters)
    opened_input = _ensure_preprocessing(opened_input, _resolve_standardize(parameters, None))
    classes = np.arange(parameters.count_centers())
    label_mapping = LabelMapping(classes, group_labels=classes[:0], group_of_code=np.zeros(len(opened_input.labels)))
    dataset = to_unlabeled_dataset(context, opened_input, count_groups=False)
    problem = FitProblem(context, dataset, parameters.build_config(len(classes), DEFAULT_METRIC), rng)
    return ProblemSetup(opened_input, label_mapping, problem, parameters.get_method(), DEFAULT_METRIC)


def check_problem(setup: ProblemSetup, label_consumer: str | None = None) -> None:
    """Raise `InputError` if the row counts or the method rule out the fit. The counts may be upper bounds.

    `label_consumer` names a caller that requires predicted labels even if the method does not.
    """
    config = setup.problem.config
    dataset = setup.problem.dataset
    classes = setup.label_mapping.classes
    valid_row_count = int(dataset.group_counts.sum())
    if not dataset.group_weights.any():
        cause = "every weight is zero" if valid_row_count else "every row was skipped"
        raise InputError(f"{dataset.name} has no rows to fit: {cause}.")
    if label_consumer is None and setup.method.label_use == "required":
        label_consumer = f"method={setup.method.name!r}"
    if label_consumer is not None and not dataset.group_weights[:-1].any():
        raise InputError(
            f"{label_consumer} needs predicted labels, and {dataset.name} has none. Pass y (--labels). "
            "Without labels, only a fit with method='auto' works."
        )
    if config.init is None and valid_row_count < config.n_clusters:
        raise InputError(
            f"{dataset.name} has n_samples={valid_row_count}, fewer than n_clusters={config.n_clusters}. "
            "Lower n_clusters."
        )
    if valid_row_count < dataset.n_rows and classes.dtype.kind == "i" and -1 in classes:
        raise InputError("-1 marks skipped rows, so it cannot also be a class. Give that class another label.")
    if config.init is not None and config.is_spherical:
        _check_init_directions(config.init, setup)
    setup.method.validate(setup.problem)


def _check_init_directions(init: np.ndarray, setup: ProblemSetup) -> None:
    preprocessing = setup.opened_input.preprocessing
    cause = "is all zero"
    if preprocessing is not None and preprocessing.standardizes:
        if preprocessing.is_placeholder:
            return
        cause = "equals the mean of all rows"
    if not init.any(axis=1).all():
        raise InputError(
            f"init: center {init.any(axis=1).argmin()} {cause}, so it has no direction under "
            f"metric={setup.metric_name!r}."
        )


def _resolve_standardize(parameters: Parameters, initial: InitialCenters | None) -> bool:
    if parameters.standardize == "auto":
        return initial is not None and initial.standardizes
    return bool(parameters.standardize)


def _ensure_preprocessing(opened_input: OpenedInput, standardizes: bool) -> OpenedInput:
    if opened_input.preprocessing is not None or not (standardizes or opened_input.imputes):
        return opened_input
    return replace(opened_input, preprocessing=Preprocessing.make_placeholder(opened_input.n_features, standardizes))


def _set_up_augmented_problem(
    parameters: AugmentedParameters,
    context: JobContext,
    opened_input: OpenedInput,
    feature_names: list[str] | None,
    rng: np.random.Generator,
) -> ProblemSetup:
    initial = load_initial_centers(parameters.init, opened_input.n_features, opened_input.storage_options)
    metric_name = _resolve_metric(parameters, initial)
    opened_input = _ensure_preprocessing(opened_input, _resolve_standardize(parameters, initial))
    n_clusters = check_count("n_clusters", parameters.n_clusters)
    target_size = parameters.get_config_fields().get("target_cluster_size")
    target_count = None if target_size is None else count_target_clusters(opened_input.n_rows, target_size)
    if initial is None:
        n_clusters = n_clusters or target_count
    init = None
    init_classes = None
    if initial is not None:
        check_feature_names(opened_input.name, feature_names, initial.column_names)
        preprocessing = opened_input.preprocessing
        init = initial.centers if preprocessing is None else preprocessing.transform_centers(initial.centers)
        init_classes = initial.classes
    if init is None or init_classes is None:
        label_mapping = build_label_mapping(opened_input.labels, n_clusters, init, parameters.unlabeled)
    else:
        label_mapping, init = match_by_class(opened_input.labels, n_clusters, init, init_classes, parameters.unlabeled)
    if init is not None and target_count is not None:
        label_mapping, init = add_clusters(label_mapping, init, target_count)
    config = parameters.build_config(len(label_mapping.classes), metric_name, init=init)
    dataset = opened_input.to_dataset(
        context, label_mapping.group_of_code, len(label_mapping.group_labels), config.is_spherical, count_groups=False
    )
    if init_classes is not None:
        # Without predictions, the classes 0 to k - 1 only number the clusters, and an unused center may move.
        is_numbered = np.array_equal(init_classes, np.arange(len(init_classes)))
        config = replace(config, keeps_absent_classes=bool(dataset.group_counts[:-1].any()) or not is_numbered)
    problem = FitProblem(context, dataset, config, rng)
    method = add_size_limits(parameters.get_method(), config)
    return ProblemSetup(opened_input, label_mapping, problem, method, metric_name)


def _resolve_metric(parameters: AugmentedParameters, initial: InitialCenters | None) -> str:
    if parameters.metric != "auto":
        return parameters.metric
    if initial is None or initial.metric is None:
        return DEFAULT_METRIC
    metric_names = get_metric_names(parameters.FAMILY)
    if initial.metric not in metric_names:
        raise InputError(
            f"init was fitted with metric={initial.metric!r}, which {parameters.ESTIMATOR_NAME} does not support. "
            f"Set metric (--metric) to one of {', '.join(map(repr, metric_names))}."
        )
    return initial.metric
