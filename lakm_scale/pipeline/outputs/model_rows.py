"""Open an input for a fitted model, together with the columns that an output copies from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.algorithms.common.block_assigner import make_dataset_index
from lakm_scale.algorithms.common.dataset_search import (
    DatasetSearch,
    SearchOptions,
    estimate_batch_bytes,
    prepare_approximate_search,
)
from lakm_scale.algorithms.curation.row_labeler import FitLabels, RowLabeler
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.sorting.merging import SortBudget
from lakm_scale.dataset.source_rows.columns import SourceColumns, VectorColumns
from lakm_scale.dataset.source_rows.schemas import find_renamed_columns
from lakm_scale.dataset.source_rows.tables import open_table_rows
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.tabular.table import MatrixTable
from lakm_scale.formats.tabular.table_reader import TableReader
from lakm_scale.io.locations import Location, LocationLike, is_location_like, resolve_location
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.kernels.distances.metrics import MANHATTAN, SQUARED_EUCLIDEAN
from lakm_scale.pipeline.fitted_model import FittedModel, as_fitted_model
from lakm_scale.pipeline.inputs import (
    adapt_input_to_model,
    describe_inputs,
    get_feature_names,
    open_described_input,
    to_unlabeled_dataset,
    validate_numeric_array,
)
from lakm_scale.pipeline.job_options import JobOptions, open_job_context, split_options
from lakm_scale.pipeline.model_io import read_model
from lakm_scale.pipeline.outputs.fit_input import may_be_limited_fit_input, reproduces_inertia
from lakm_scale.store.input_source import InputKind, InputSource, JobInputs, classify_points
from lakm_scale.store.labels import SKIPPED_LABEL, encode_classes
from lakm_scale.store.path_overlap import check_no_overlap

CLUSTER_COLUMN = "cluster"
DISTANCE_COLUMN = "distance"


class OutputRequest(NamedTuple):
    """The validated arguments that all outputs have."""

    model: FittedModel
    inputs: JobInputs
    job: JobOptions
    use_fit_labels: bool | None  # None uses them only for the input of a fit under limits

    def resolve_output(self, path: LocationLike) -> Location:
        """Return the location of an output, which may overlap neither the input nor the model."""
        storage_options = self.inputs.options.storage_options
        location = resolve_location(path, storage_options)
        check_no_overlap([location], [*self.inputs.locations, *self.model.list_locations()], storage_options)
        return location


def build_output_request(model: Any, X: Any, use_fit_labels: bool | None, options: dict[str, Any]) -> OutputRequest:
    """Load `model` if it is a path, and classify `X`. Job options that `options` omits are those of the model."""
    job, read_options = split_options(options)
    if is_location_like(model):
        model = read_model(resolve_location(model, read_options.storage_options))
    fitted_model = as_fitted_model(model)
    if fitted_model is None:
        raise InputError(
            f"model must be a fitted estimator or the directory of a saved model, got a {type(model).__name__} "
            "without centers. Call fit first."
        )
    if use_fit_labels and fitted_model.labels is None:
        raise InputError("The model has no labels of its fit. Fit it with compute_labels=True.")
    is_estimator = hasattr(model, "get_job_options")
    model_job = model.get_job_options() if is_estimator else JobOptions(on_nonfinite=fitted_model.on_nonfinite)
    job = replace(model_job, **{field.name: options[field.name] for field in fields(job) if field.name in options})
    points = _select_frame_features(classify_points(X, read_options), fitted_model)
    return OutputRequest(fitted_model, JobInputs(points), job, use_fit_labels)


def _select_frame_features(points: InputSource, model: FittedModel) -> InputSource:
    """A data frame is read as a table, so that it may have columns besides the features."""
    if not (points.is_loaded and hasattr(points.value, "columns")):
        return points
    names = list(map(str, getattr(points.value, "column_names", points.value.columns)))
    if model.feature_names is not None and {*model.feature_names} <= {*names}:
        options = replace(points.options, columns=list(model.feature_names))
    elif len(names) == model.n_features:
        options = replace(points.options, columns=range(len(names)))
    else:
        options = replace(points.options, drop_columns=())
    return replace(points, options=options)


@dataclass(frozen=True)
class ClusterLabels:
    """The user's label for each cluster number of `LabeledRows`."""

    classes: np.ndarray  # sorted

    @cached_property
    def values(self) -> pa.Array:
        """The classes, and then the label of no cluster: -1 among signed integers that lack it, and otherwise null."""
        labels = pa.array(self.classes)
        has_sentinel = self.classes.dtype.kind == "i" and SKIPPED_LABEL not in self.classes
        return pa.concat_arrays([labels, pa.array([SKIPPED_LABEL if has_sentinel else None], labels.type)])


class ModelRows(NamedTuple):
    """An open job on the rows of an input."""

    context: JobContext
    dataset: Dataset
    columns: SourceColumns
    labeler: RowLabeler
    labels: ClusterLabels

    def get_output_names(self, *added_names: str) -> list[str]:
        """Return the names of the source columns. One that an added column has, or `cluster` or `distance`, changes."""
        names = self.columns.schema.names
        new_names = find_renamed_columns(names, (CLUSTER_COLUMN, DISTANCE_COLUMN, *added_names))
        return [new_names.get(name, name) for name in names]


@contextmanager
def open_model_rows(request: OutputRequest) -> Iterator[ModelRows]:
    """Start the job of `request`. Its rows are checked and preprocessed as in `predict`."""
    model = request.model
    with open_job_context(request.job) as context:
        opened_input, columns = _open_source(context, request)
        dataset = to_unlabeled_dataset(
            context, opened_input, normalize=model.objective.is_spherical, count_groups=False
        )
        needs_comparison = request.use_fit_labels is None and may_be_limited_fit_input(model, dataset)
        fit_labels = _open_fit_labels(context, model, dataset) if request.use_fit_labels or needs_comparison else None
        context.memory.retain(COST_MODEL.estimate_index_bytes(*model.centers.shape))
        labeler = _make_labeler(context, model, dataset, fit_labels)
        if needs_comparison and not reproduces_inertia(context, model, dataset, labeler):
            labeler = _make_labeler(context, model, dataset, None)
        yield ModelRows(context, dataset, columns, labeler, ClusterLabels(np.sort(model.classes)))


def _make_labeler(
    context: JobContext, model: FittedModel, dataset: Dataset, fit_labels: FitLabels | None
) -> RowLabeler:
    objective = model.objective
    centers = np.ascontiguousarray(model.centers, np.float64)
    target_recall = model.parameters.get_target_recall() if fit_labels is None else None
    search = prepare_approximate_search(context, dataset, centers, SearchOptions(target_recall))
    return RowLabeler(
        centers=centers,
        cluster_of_center=np.argsort(np.argsort(model.classes)).astype(np.int32),
        search=search or DatasetSearch(make_dataset_index(context, dataset, objective.metric, centers)),
        search_bytes=estimate_batch_bytes(context, dataset, len(centers), target_recall),
        metric=MANHATTAN if objective.metric.name == MANHATTAN.name else SQUARED_EUCLIDEAN,
        convert_costs=objective.distance_factory(centers[:1]).get_cost_converter(),
        input_name=dataset.name,
        outlier_radius=model.outlier_radius,
        fit_labels=fit_labels,
    )


def _open_source(context: JobContext, request: OutputRequest) -> tuple[OpenedInput, SourceColumns]:
    model, inputs, job, _ = request
    descriptor = describe_inputs(context, inputs, job, validate_numeric_array, len(model.centers))
    readers = [reader for reader in descriptor.readers if reader.n_rows != 0]
    tables = [
        reader for reader in readers if isinstance(reader, TableReader) and not isinstance(reader.table, MatrixTable)
    ]
    if not tables or len(tables) < len(readers):
        opened_input = open_described_input(context, descriptor)
        names = get_feature_names(inputs, opened_input)
        return adapt_input_to_model(model, opened_input, names, job), VectorColumns.from_input(opened_input)
    is_in_files = inputs.points.kind is InputKind.FILES
    if is_in_files:
        context.require_worker_access(*inputs.points.snapshot.get_locations())
    opened_input, columns = open_table_rows(context, tables, SortBudget.from_context(context).buffer_bytes, is_in_files)
    opened_input = replace(opened_input, skip_nonfinite=descriptor.skip_nonfinite)
    metadata = tables[0].get_table_metadata()
    has_names = metadata["header"] and len(metadata["feature_columns"]) == opened_input.n_features > 1
    return adapt_input_to_model(model, opened_input, metadata["feature_columns"] if has_names else None, job), columns


def _open_fit_labels(context: JobContext, model: FittedModel, dataset: Dataset) -> FitLabels:
    labels = model.labels
    assert labels is not None
    if len(labels) != dataset.n_rows:
        raise InputError(
            f"The model was fitted on {len(labels):,} rows, but {dataset.name} has {dataset.n_rows:,}. "
            "The labels of a fit apply only to its own input, read with the same options."
        )
    labels.check_not_replaced()
    context.input_checks.add(labels.check_not_replaced)
    stored: Any = labels.array
    if not context.executor.shares_memory:
        stored = context.scratch.spill_array(stored) if isinstance(stored, np.ndarray) else stored
        context.require_worker_access(stored.path)
    return FitLabels(stored, encode_classes(model.classes))
