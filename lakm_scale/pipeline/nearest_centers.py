"""The n nearest centers of each row and their distances, with no table of all distances."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.common.block_assigner import make_dataset_index
from lakm_scale.algorithms.common.dataset_search import (
    DatasetSearch,
    SearchOptions,
    estimate_batch_bytes,
    prepare_approximate_search,
)
from lakm_scale.chunking import get_chunking
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.nearest_output import NearestOutput, PendingRows, create_nearest_output
from lakm_scale.dataset.passes import run_pass
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.memory_advice import require_memory
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import SCRATCH_OPTION, ResourceEstimate, check_disk_space
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.output import write_table
from lakm_scale.io.atomic_output import check_file_replaceable
from lakm_scale.io.locations import resolve_location
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.limits import make_overflow_error
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.inputs import ArrayValidator, validate_numeric_array
from lakm_scale.pipeline.job_options import DEFAULT_JOB_OPTIONS, JobOptions
from lakm_scale.pipeline.predict import check_output_overlap, classify_seeded_inputs, open_rows
from lakm_scale.pipeline.validation import check_count
from lakm_scale.store.export import get_export_suffix
from lakm_scale.store.ids import StoredIds
from lakm_scale.store.input_source import DEFAULT_READ_OPTIONS, JobInputs
from lakm_scale.store.labels import SKIPPED_LABEL, LabelSlice, encode_classes

_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv")
_RESULT_BYTES = 16  # of one label and its distance, at most
_RESULT_COPIES = 2  # a task's results are those of its partition, and those of its current batch


class NearestTable(NamedTuple):
    """What `write_nearest_centers` wrote."""

    n_rows: int
    recall: float | None  # measured; None if the search was exact


class _SearchedInput(NamedTuple):
    context: JobContext
    opened_input: OpenedInput
    output: NearestOutput
    recall: float | None


def find_nearest_centers(
    model: FittedModel,
    X: Any,
    n_centers: int = 1,
    *,
    seeds: Any = None,
    job: JobOptions = DEFAULT_JOB_OPTIONS,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    validate_array: ArrayValidator = validate_numeric_array,
) -> tuple[Any, Any]:
    """Return the classes of the `n_centers` nearest centers of each row, and the distances of `compute_distances`.

    Both have shape (n_samples, n_centers), nearest first, and are -1 and NaN for a skipped row. They are NumPy arrays
    if `X` is in memory, and otherwise Dask arrays. The other arguments are as in `predict_labels`.
    """
    inputs = classify_seeded_inputs(model, X, seeds, read_options)
    with _search_input(model, inputs, n_centers, job, validate_array) as searched:
        return searched.output.to_user_arrays(searched.context, model.classes, not searched.opened_input.in_memory)


def write_nearest_centers(
    model: FittedModel,
    X: Any,
    path: str,
    *,
    n_centers: int,
    has_distances: bool,
    seeds: Any,
    job: JobOptions,
    read_options: ReadOptions,
    overwrite: bool,
) -> NearestTable:
    """Write a table with the columns `id` or `row`, `label`, `distance`, `label_2`, `distance_2` and so on.

    The distance columns are present if `has_distances`. The suffix of `path` selects the format.
    """
    get_export_suffix(path, _TABLE_SUFFIXES, "several labels per row or of distances")
    location = resolve_location(path, read_options.storage_options)
    inputs = classify_seeded_inputs(model, X, seeds, read_options)
    check_output_overlap(location, model, inputs)
    check_file_replaceable(location, overwrite)
    with _search_input(model, inputs, n_centers, job, validate_numeric_array) as searched:
        n_rows = write_table(location, _iter_table_batches(searched, model.classes, has_distances), overwrite)
    return NearestTable(n_rows, searched.recall)


@contextmanager
def _search_input(
    model: FittedModel, inputs: JobInputs, n_centers: int, job: JobOptions, validate_array: ArrayValidator
) -> Iterator[_SearchedInput]:
    centers = np.ascontiguousarray(model.centers, np.float64)
    if n_centers is None or check_count("n_centers", n_centers) not in range(len(centers) + 1):
        raise InputError(f"n_centers must be from 1 to the model's {len(centers):,} clusters, got {n_centers!r}.")
    n_centers = int(n_centers)
    target_recall = model.parameters.get_target_recall()
    objective = model.objective
    with open_rows(model, inputs, job, validate_array) as (context, opened_input, dataset):
        partition_rows = max(partition.n_rows for partition in dataset.partitions)
        result_bytes = _RESULT_BYTES * n_centers * partition_rows
        state_bytes = min(result_bytes, 4 * get_chunking().chunk_bytes)  # two incomplete chunks of each array
        index_bytes = COST_MODEL.estimate_index_bytes(*centers.shape)

        def get_work_bytes(context: JobContext) -> int:
            return _RESULT_COPIES * result_bytes + estimate_batch_bytes(context, dataset, len(centers), target_recall)

        def estimate_stages(context: JobContext) -> list[ResourceEstimate]:
            stage = dataset.estimate_pass("predict", state_bytes, get_work_bytes(context))
            return [stage._replace(reserved_bytes=index_bytes)]

        require_memory(context, estimate_stages)
        if not opened_input.in_memory:
            check_disk_space([(context.scratch_dir, _RESULT_BYTES * n_centers * dataset.n_rows, SCRATCH_OPTION)])
        output = create_nearest_output(context, opened_input, model.classes, n_centers)
        with context.memory.reserve(index_bytes), context.profile_phase("predict"):
            search = prepare_approximate_search(context, dataset, centers, SearchOptions(target_recall), n_centers)
            search = search or DatasetSearch(make_dataset_index(context, dataset, objective.metric, centers))
            convert_costs = objective.distance_factory(centers[:1]).get_cost_converter()
            task = partial(
                _search_partition, search, convert_costs, encode_classes(model.classes), output, dataset.name
            )
            reduction = Reduction(task, output.merge, state_bytes=state_bytes, work_bytes=get_work_bytes(context))
            run_pass(context, dataset, reduction)
        yield _SearchedInput(context, opened_input, output, search.recall)


def _search_partition(
    search: DatasetSearch,
    convert_costs: Callable[[np.ndarray], np.ndarray],
    stored_values: np.ndarray,
    output: NearestOutput,
    input_name: str,
    blocks: BlockIterator,
) -> PendingRows:
    n_centers = output.labels.shape[1]
    labels = np.full((blocks.n_rows, n_centers), SKIPPED_LABEL, stored_values.dtype)
    distances = np.full(labels.shape, np.nan)
    for block, seeds in search.iter_batches(blocks):
        nearest = search.index.find_nearest(block.points, n_centers, seeds)
        if not np.isfinite(nearest.distances[:, -1]).all():
            raise make_overflow_error(input_name)
        labels[block.positions] = stored_values[nearest.labels]
        distances[block.positions] = convert_costs(nearest.distances)
    return output.write(PendingRows([LabelSlice(blocks.first_row, labels)], [LabelSlice(blocks.first_row, distances)]))


def _iter_table_batches(searched: _SearchedInput, classes: np.ndarray, has_distances: bool) -> Iterator[dict[str, Any]]:
    """A skipped row has null distances, and the label -1 if the classes are signed integers, and otherwise null."""
    import pyarrow as pa

    output = searched.output
    store = searched.opened_input.store
    ids = StoredIds(store.segments) if store is not None and store.has_ids else None
    class_values = None if classes.dtype.kind == "i" else pa.array(classes)
    n_rows, n_centers = output.labels.shape
    batch_rows = getattr(output.labels, "chunk_rows", n_rows)
    for start in range(0, n_rows, batch_rows):
        rows = np.arange(start, min(start + batch_rows, n_rows))
        labels = output.labels[start : start + batch_rows]
        distances = output.distances[start : start + batch_rows]
        is_skipped = np.isnan(distances[:, 0])
        columns = {"row": rows} if ids is None else {"id": ids.take(rows)}
        for rank in range(n_centers):
            suffix = f"_{rank + 1}" if rank else ""
            values = labels[:, rank].astype(np.promote_types(labels.dtype, np.int32))
            if class_values is not None:
                values = class_values.take(pa.array(values, mask=is_skipped))
            columns[f"label{suffix}"] = values
            if has_distances:
                columns[f"distance{suffix}"] = pa.array(distances[:, rank], mask=is_skipped)
        yield columns
