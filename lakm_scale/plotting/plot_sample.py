"""The sample of rows, with their predicted and final clusters, from which the plots are drawn."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from lakm_scale.algorithms.common.assignment import AssignmentRequest
from lakm_scale.algorithms.method import Solution
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.label_output import LabelWriter
from lakm_scale.dataset.sampling import StratifiedSample, draw_sample
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.limits import MIB
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.fitting.predicted_labels import build_label_mapping
from lakm_scale.pipeline.fitting.problem_setup import ProblemSetup
from lakm_scale.pipeline.inputs import open_model_input
from lakm_scale.pipeline.job_options import JobOptions, open_job_context
from lakm_scale.pipeline.parameters import AugmentedParameters
from lakm_scale.store.ids import StoredIds
from lakm_scale.store.input_source import classify_inputs

_BASE_SAMPLE_ROWS = 2**15
_ROWS_PER_CLUSTER = 200
_MAX_SAMPLE_BYTES = 32 * MIB
_MAX_PLOTTED_ROWS = 3000
_MAX_MULTIPLICATIONS = 2**35  # for assigning the sample to the centers


@dataclass(frozen=True)
class PlotSample:
    """A random sample in random order, so every prefix is also a random sample.

    Attributes
    ----------
    points : ndarray of shape (n_rows, n_features)
    sampling_weights : float ndarray of shape (n_rows,)
        The total input weight that each row represents.
    predicted_groups : int ndarray of shape (n_rows,)
        Indices into `group_labels`, or `len(group_labels)` for a row without a prediction.
    final_clusters : int32 ndarray of shape (n_rows,)
        Indices into `classes`, or -1 for an outlier.
    group_labels : ndarray of shape (n_groups,)
        Labels of the predicted clusters.
    classes : ndarray of shape (n_clusters,)
        Labels of the final clusters.
    is_complete : bool
        Whether the sample contains every input row.
    user_weights : float ndarray of shape (n_rows,) or None
        The rows' `sample_weight`, if one was given.
    row_numbers : int64 ndarray of shape (n_rows,)
        The index of each row in the input.
    ids : StoredIds or None
        The ids of all input rows, if they outlive the job that drew the sample.
    """

    points: np.ndarray
    sampling_weights: np.ndarray
    predicted_groups: np.ndarray
    final_clusters: np.ndarray
    group_labels: np.ndarray
    classes: np.ndarray
    is_complete: bool
    user_weights: np.ndarray | None
    row_numbers: np.ndarray
    ids: StoredIds | None = None

    @classmethod
    def from_fit(cls, model: FittedModel, setup: ProblemSetup, solution: Solution) -> Self:
        """Reuse the sample of a fit whose input is still open, so that the input is not read again."""
        context = setup.problem.context
        dataset = setup.problem.dataset
        n_clusters = len(model.classes)
        sample = solution.sample or _draw_rows(context, dataset, n_clusters)
        row_count = _choose_sample_size(context, dataset, n_clusters)
        return cls._from_sample(model, context, sample.take_prefix(row_count), setup.label_mapping.group_labels)

    @classmethod
    def from_input(
        cls, model: FittedModel, job: JobOptions, X: Any, y: Any, weights: Any, read_options: dict[str, Any]
    ) -> Self:
        """Sample `X`, or the store that the model was fitted on if `X` is None."""
        uses_fitted_store = X is None
        if uses_fitted_store:
            X = _get_fitted_store(model.report["input"], y, weights)
        parameters = model.parameters
        inputs = classify_inputs(X, y if parameters.USES_PREDICTIONS else None, weights, ReadOptions(**read_options))
        with open_job_context(job) as context:
            opened_input = open_model_input(context, model, inputs, job)
            group_labels = opened_input.labels[:0]
            group_of_code = np.zeros(len(opened_input.labels))
            if isinstance(parameters, AugmentedParameters):
                label_mapping = build_label_mapping(opened_input.labels, None, None, parameters.unlabeled)
                group_labels = label_mapping.group_labels
                group_of_code = label_mapping.group_of_code
            dataset = opened_input.to_dataset(context, group_of_code, len(group_labels), model.objective.is_spherical)
            if uses_fitted_store and not _matches_report(dataset, model.report):
                raise InputError(
                    f"{opened_input.name} has changed since the fit. To plot it as it is now, pass it as X."
                )
            sample = cls._from_sample(model, context, _draw_rows(context, dataset, len(model.classes)), group_labels)
        store = inputs.points.store
        return replace(sample, ids=StoredIds(store.segments)) if store is not None and store.has_ids else sample

    @classmethod
    def _from_sample(
        cls, model: FittedModel, context: JobContext, sample: StratifiedSample, group_labels: np.ndarray
    ) -> Self:
        n_clusters = len(model.classes)
        final_clusters = np.full(len(sample), -1, np.int32)
        label_writer = LabelWriter(np.arange(n_clusters, dtype=np.int32), final_clusters)
        request = AssignmentRequest(label_writer, compute_sums=False)
        dataset = sample.to_dataset(n_clusters)
        model.objective.write_labels(context, dataset, model.centers, request, model.outlier_radius)
        return cls(
            points=sample.points.copy(),
            sampling_weights=sample.sampling_weights,
            predicted_groups=sample.groups,
            final_clusters=final_clusters,
            group_labels=group_labels,
            classes=model.classes,
            is_complete=sample.is_complete,
            user_weights=sample.user_weights,
            row_numbers=sample.row_numbers,
        )

    @cached_property
    def has_prediction(self) -> np.ndarray:
        return self.predicted_groups < len(self.group_labels)

    @cached_property
    def cluster_of_group(self) -> np.ndarray | None:
        """For each predicted cluster, the index of the final cluster with the same label; None if any has none."""
        cluster_of_label = index_by_label(self.classes)
        clusters = np.array([cluster_of_label.get(label, -1) for label in self.group_labels.tolist()], np.int64)
        return clusters if self.has_prediction.any() and (clusters >= 0).all() else None

    @cached_property
    def predicted_clusters(self) -> np.ndarray:
        """Each row's prediction as an index into `classes`, or -1; `final_clusters` if `cluster_of_group` is None."""
        if self.cluster_of_group is None:
            return self.final_clusters
        return np.append(self.cluster_of_group, -1)[self.predicted_groups]

    @cached_property
    def is_changed(self) -> np.ndarray:
        return (self.predicted_clusters >= 0) & (self.predicted_clusters != self.final_clusters)

    def select_plot_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return the first indices of `mask`, limited by `_MAX_PLOTTED_ROWS` and by the rows' size as float64."""
        max_rows = np.clip(_MAX_SAMPLE_BYTES // (8 * self.points.shape[1]), 64, _MAX_PLOTTED_ROWS)
        return np.flatnonzero(mask)[:max_rows]

    def describe_rows(self, n_rows: int, is_subset: bool = False) -> str:
        """Return the subtitle text that says whether the `n_rows` plotted rows are a sample."""
        return f"all {n_rows:,} rows" if self.is_complete and not is_subset else f"a sample of {n_rows:,} rows"


def index_by_label(classes: np.ndarray) -> dict[Any, int]:
    return {label: index for index, label in enumerate(classes.tolist())}


def _get_fitted_store(input_report: dict[str, Any], y: Any, weights: Any) -> str:
    if input_report["store"] is None:
        raise InputError(
            "This plot requires rows, but X=None and the model was not fitted on a store. Use Plots(model, X, y)."
        )
    if input_report.get("labels_beside") and y is None:
        raise InputError("The fit used predictions from outside its store, but y=None. Use Plots(model, y=...).")
    if input_report.get("weighted") and weights is None:
        raise InputError("The fit used weights, but sample_weight=None. Use Plots(model, sample_weight=...).")
    return input_report["store"]


def _matches_report(dataset: Dataset, report: dict[str, Any]) -> bool:
    counts = dataset.group_counts[:-1]
    expected = np.array(report["clusters"].get("predicted_size", counts))
    return dataset.n_rows == report["input"]["rows"] and np.array_equal(counts[counts > 0], expected[expected > 0])


def _choose_sample_size(context: JobContext, dataset: Dataset, n_clusters: int) -> int:
    free_bytes = context.budget.memory_bytes - context.memory.reserved_bytes - dataset.task_bytes
    row_bytes = dataset.n_features * dataset.dtype.itemsize + 64
    memory_row_limit = min(_MAX_SAMPLE_BYTES, free_bytes // 4) // row_bytes
    compute_row_limit = max(_MAX_MULTIPLICATIONS // (n_clusters * dataset.n_features), 2**12)
    target_rows = max(_BASE_SAMPLE_ROWS, _ROWS_PER_CLUSTER * n_clusters)
    return max(min(target_rows, memory_row_limit, compute_row_limit), 32)


def _draw_rows(context: JobContext, dataset: Dataset, n_clusters: int) -> StratifiedSample:
    n_rows = _choose_sample_size(context, dataset, n_clusters)
    return draw_sample(context, dataset, n_rows, n_rows // (8 * len(dataset.group_counts)), np.random.default_rng(0))
