"""Score a clustering against a reference."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.common.assignment import AssignmentRequest, assign_dataset
from lakm_scale.dataset.label_output import to_user_labels
from lakm_scale.errors import InputError, StoreError
from lakm_scale.execution.context import JobContext
from lakm_scale.experiments.agreement import build_contingency_table, compute_agreement
from lakm_scale.experiments.reference import Reference
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.opening import open_metadata_column
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.pairing.column_pairing import pair_column
from lakm_scale.pairing.join_context import JoinContext
from lakm_scale.pairing.keys import get_column_keys, get_stored_ids
from lakm_scale.pipeline.fitted_model import FittedModel, as_fitted_model
from lakm_scale.pipeline.fitting.fit import fit_model
from lakm_scale.pipeline.initial_centers import check_centers, find_saved_centers
from lakm_scale.pipeline.inputs import open_input, open_model_input, to_unlabeled_dataset
from lakm_scale.pipeline.job_options import JobOptions, open_job_context, split_options
from lakm_scale.pipeline.model_io import LABELS_DIRECTORY, read_model
from lakm_scale.pipeline.parameters import KMeansParameters
from lakm_scale.store.input_source import classify_inputs
from lakm_scale.store.model_labels import find_model_directory, get_report_fingerprint, is_store_prefix
from lakm_scale.store.reader import try_open_store


class _Clustering(NamedTuple):
    name: str  # of the parameter of `evaluate`
    labels: Any  # any input that `y` may be
    centers: np.ndarray | str | None = None  # an array or a path
    ids: Any = None  # the row ids of a fitted model's input
    model: FittedModel | None = None


@dataclass(frozen=True)
class _TruncatedColumn(MetadataColumn):
    """The first `row_count` values of `array`."""

    row_count: int = 0

    def __len__(self) -> int:
        return self.row_count


def evaluate(result: Any, reference: Any, X: Any = None, **options: Any) -> dict[str, Any]:
    """Compute the agreement of two clusterings and, given their points, both k-means costs.

    Parameters
    ----------
    result, reference : fitted estimator, Reference, path, or labels of shape (n_samples,)
        A path is the output directory of `lakm fit` or `lakm corrupt`, or a label file. Two fits on one store are
        compared on the rows that it had at the earlier fit.
    X : array of shape (n_samples, n_features), path or store, optional
        The points. A cost is the sum of squared distances to the nearest center. The centers of plain labels are
        their means. Both costs use the preprocessing of `result`, or else that of `reference`.
    **options
        As for `reference_clustering`.

    Returns
    -------
    dict
        "rows", "nmi", "ari", "accuracy" and the realized "alpha"; "unmatched_rows" if only one side has some; and,
        given `X`, "cost", "reference_cost" and "cost_ratio", which is None if the reference's cost is 0.
    """
    job, read_options = split_options(options)
    result = _to_clustering("result", result, read_options.storage_options)
    reference = _to_clustering("reference", reference, read_options.storage_options)
    with open_job_context(job) as context:
        label_options = read_options.get_label_options()
        result_column = _open_labels(context, result, label_options)
        reference_column = _open_labels(context, reference, label_options)
        unmatched_count = abs(len(result_column) - len(reference_column))
        if unmatched_count and _are_fits_on_one_store([result.model, reference.model], X, read_options):
            row_count = min(len(result_column), len(reference_column))
            result_column = _TruncatedColumn(result_column.name, result_column.array, row_count=row_count)
            paired_column: MetadataColumn = _TruncatedColumn(
                reference_column.name, reference_column.array, row_count=row_count
            )
        else:
            use_cluster = not context.executor.shares_memory
            join_context = JoinContext(context, partial(context.make_scratch_directory, "join"), use_cluster)
            paired_column = pair_column(join_context, get_column_keys(result_column), reference_column, "labels")
            unmatched_count = paired_column.unmatched_count
        scores = compute_agreement(build_contingency_table(result_column, paired_column)).to_json()
    if unmatched_count:
        scores["unmatched_rows"] = unmatched_count
    if X is not None:
        models = [clustering.model for clustering in (result, reference) if clustering.model is not None]
        preprocessing_model = next((model for model in models if model.preprocessing is not None), None)
        if preprocessing_model is not None and "on_nonfinite" not in options:
            job = copy.replace(job, on_nonfinite=preprocessing_model.on_nonfinite)
        cost = _compute_cost(X, result, preprocessing_model, job, read_options)
        reference_cost = _compute_cost(X, reference, preprocessing_model, job, read_options)
        cost_ratio = cost / reference_cost if reference_cost else None
        scores |= {"cost": cost, "reference_cost": reference_cost, "cost_ratio": cost_ratio}
    return scores


def _to_clustering(name: str, value: Any, storage_options: dict[str, Any] | None) -> _Clustering:
    if isinstance(value, Reference):
        return _Clustering(name, value.labels, value.centers)
    model = as_fitted_model(value)
    if model is not None:
        if model.labels is None:
            raise InputError(f"{name} is a model without labels. Fit it with compute_labels=True.")
        return _Clustering(name, to_user_labels(model.labels), model.user_centers, model.labels.ids, model)
    if (directory := find_model_directory(value, storage_options)) is not None:
        model = read_model(directory)
        return _Clustering(name, str(directory / LABELS_DIRECTORY), model.user_centers, model=model)
    if hasattr(value, "cluster_centers_"):  # an estimator of another library
        return _Clustering(name, value.labels_, value.cluster_centers_)
    centers_file = find_saved_centers(value, storage_options)
    if centers_file is not None:
        return _Clustering(name, str(centers_file.parent / LABELS_DIRECTORY), str(centers_file))
    return _Clustering(name, value)


def _are_fits_on_one_store(models: list[FittedModel | None], X: Any, options: ReadOptions) -> bool:
    """Return whether each model was fitted on the first rows of one store: `X`, or the input of either fit."""
    reports = [model.report for model in models if model is not None and get_report_fingerprint(model.report)]
    if len(reports) < len(models):
        return False
    for source in (X, *(report["input"]["store"] for report in reports)):
        with suppress(InputError, StoreError):  # it may have been moved or deleted
            store = try_open_store(source, options.storage_options)
            if store is not None and all(
                is_store_prefix(store, report["input"]["rows"], get_report_fingerprint(report)) for report in reports
            ):
                return True
    return False


def _open_labels(context: JobContext, clustering: _Clustering, options: ReadOptions) -> MetadataColumn:
    column = open_metadata_column(clustering.labels, clustering.name, options, context.scratch.parent_directory)
    if clustering.ids is None:
        return column
    return copy.replace(column, id_candidates=(get_stored_ids(clustering.ids, clustering.name),))


def _compute_cost(
    X: Any, clustering: _Clustering, preprocessing_model: FittedModel | None, job: JobOptions, read_options: ReadOptions
) -> float:
    init = clustering.centers
    if init is None:
        model = fit_model(KMeansParameters(method="mean"), X, clustering.labels, job=job, read_options=read_options)
        if preprocessing_model is None:
            assert model.inertia is not None
            return model.inertia
        init = model.user_centers
    with open_job_context(job) as context:
        if preprocessing_model is None:
            opened_input = open_input(context, X, job=job, read_options=read_options)
        else:
            opened_input = open_model_input(context, preprocessing_model, classify_inputs(X, options=read_options), job)
        dataset = to_unlabeled_dataset(context, opened_input, count_groups=False)
        centers = check_centers(init, opened_input.n_features, opened_input.storage_options)
        assert centers is not None
        if opened_input.preprocessing is not None:
            centers = opened_input.preprocessing.transform_centers(centers)
        with context.profile_phase("cost"):
            return assign_dataset(context, dataset, centers, AssignmentRequest()).totals.cost
