"""`correct_labels`: give each row its most probable class, and the probability that its given label is wrong."""

import logging
from copy import replace
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from lakm_scale.algorithms.label_correction.corrector import CELL_METHODS
from lakm_scale.algorithms.label_correction.passes import CorrectionWriters, write_corrections
from lakm_scale.algorithms.label_correction.suspects import SuspectLimit
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.label_output import LabelWriter, open_label_output, to_user_labels
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.pipeline.correction.job import MIN_CLASSES, count_labeled_classes, prepare_corrector
from lakm_scale.pipeline.correction.result import (
    LabelCorrection,
    build_confusions,
    build_examples,
    build_report,
    build_summary,
    build_transition_matrix,
)
from lakm_scale.pipeline.correction.tables import check_table_replaceable, resolve_outputs, write_arrow_table
from lakm_scale.pipeline.fitting.predicted_labels import build_label_mapping
from lakm_scale.pipeline.inputs import (
    attach_preprocessing,
    describe_inputs,
    measure_preprocessing,
    open_described_input,
    validate_numeric_array,
)
from lakm_scale.pipeline.job_options import JobOptions, PathLike, open_job_context, split_options
from lakm_scale.pipeline.report_page import prepare_page_output
from lakm_scale.pipeline.validation import check_choice, make_rng
from lakm_scale.store.chunked_array import ChunkedArray
from lakm_scale.store.export import Columns, FloatColumn, check_labels_replaceable, export_labels
from lakm_scale.store.input_source import JobInputs, classify_inputs
from lakm_scale.store.labels import LabelArray
from lakm_scale.store.reader import to_dask_array

_logger = logging.getLogger("lakm_scale")

_EXAMPLE_LIMIT = SuspectLimit(top=10, per_class=True)
_PARTITION_WORK_CENTERS = 1024  # a row takes about as long as a search of this many centers; this sizes partitions
_PROBABILITY_DTYPE = np.dtype(np.float32)


def correct_labels(
    X: Any,
    y: Any = None,
    *,
    method: str = "auto",
    metric: str = "euclidean",
    unlabeled: Any = "auto",
    standardize: bool = False,
    random_state: Any = None,
    out: PathLike | None = None,
    summary_out: PathLike | None = None,
    report_out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> LabelCorrection:
    """Correct wrong class labels, and fill in missing ones, from the labels of similar rows.

    A label changes only if another is more likely right. Where the features do not separate the classes, none changes,
    and `report["note"]` and a logged warning say so.

    Parameters
    ----------
    X : numeric array-like of shape (n_samples, n_features), store or path
    y : array-like of shape (n_samples,) or (n_samples, n_classes), path or column name, optional
        The given labels or class probabilities; by default the labels of the store.
    method : {"auto", "neighbors", "clusters"}, default "auto"
        Whose labels vote for a row: its nearest rows, which must all fit in memory, or its nearest small clusters.
        "auto" uses rows for up to 65,536 labeled rows.
    metric : {"euclidean", "cosine"}, default "euclidean"
    unlabeled : "auto", None or a label, default "auto"
        The label that means no label, as in `LearningAugmentedKMeans`. A null always does.
    standardize : bool, default False
        Whether to scale each feature to unit variance first, which takes one more pass.
    random_state : int, numpy.random.Generator or None
    out : path ending in .parquet, .csv, .tsv, .npy or .zarr, optional
        Also write `id` or `row`, `label`, `given`, `error_probability` and `confidence` for every row.
    summary_out : path ending in .parquet, .csv or .tsv, optional
        Also write `summary`.
    report_out : path ending in .html, optional
        Also write the report page, as `LabelCorrection.save_report` does.
    overwrite : bool, default False
        Whether to replace existing outputs.
    **options
        `on_nonfinite`, `memory_limit`, `scratch_dir`, `client`, `n_jobs` and `progress`, as in
        `LearningAugmentedKMeans`, and options for reading a file.

    Returns
    -------
    LabelCorrection
    """
    check_choice("method", method, CELL_METHODS)
    check_choice("metric", metric, ("euclidean", "cosine"))
    check_choice("standardize", standardize, (False, True))
    rng = make_rng(random_state)
    job, read_options = split_options(options)
    inputs = classify_inputs(X, y, None, read_options)
    label_file, summary_file = resolve_outputs(out, summary_out, inputs.locations, read_options.storage_options)
    if label_file is not None:
        check_labels_replaceable(label_file, overwrite)
    check_table_replaceable(summary_file, overwrite)
    other_paths = [*inputs.locations, label_file, summary_file]
    page_file = prepare_page_output(report_out, other_paths, read_options.storage_options, overwrite)

    with open_job_context(job) as context:
        opened_input = _open_input(context, inputs, job, standardize)
        classes, dataset = _group_by_class(context, opened_input, unlabeled, metric == "cosine")
        plan, corrector = prepare_corrector(context, opened_input, dataset, classes, method, _EXAMPLE_LIMIT, rng)
        # `open_label_output` would load labels from scratch space and drop it, with the ids and the other columns.
        labeled_input = replace(opened_input, in_memory=_can_write_to_memory(context, opened_input))
        with open_label_output(context, labeled_input, classes, None, overwrite=False) as output:
            writers = _create_writers(output.create_writer())
            scan = write_corrections(context, dataset, corrector, writers, _EXAMPLE_LIMIT)
            output.select_writer(writers.labels)
        labels = output.labels
        error_probability = _ProbabilityArray(writers.error_probability.target, labels.owner)
        confidence = _ProbabilityArray(writers.confidence.target, labels.owner)
        is_lazy = not opened_input.in_memory
        result = LabelCorrection(
            labels=to_user_labels(labels) if is_lazy else labels[:],
            error_probability=error_probability.to_array(is_lazy),
            confidence=confidence.to_array(is_lazy),
            classes=classes,
            transition_matrix=build_transition_matrix(scan, len(classes)),
            summary=build_summary(scan, classes),
            confusions=build_confusions(scan, classes),
            examples=build_examples(context, opened_input, scan, classes),
            report=build_report(context, dataset.n_rows, plan, corrector, scan, classes),
        )
    if label_file is not None:
        given = LabelArray(writers.given.target, classes)
        columns: Columns = {
            "given": given,
            "error_probability": error_probability.to_column(),
            "confidence": confidence.to_column(),
        }
        export_labels(labels, label_file, overwrite, extra_columns=columns)
    write_arrow_table(summary_file, result.summary, overwrite)
    if page_file is not None:
        result.save_report(page_file, overwrite=overwrite)
    if result.report["note"] is not None:
        _logger.warning(result.report["note"])
    return result


def _open_input(context: JobContext, inputs: JobInputs, job: JobOptions, standardize: bool) -> OpenedInput:
    descriptor = describe_inputs(context, inputs, job, validate_numeric_array, _PARTITION_WORK_CENTERS)
    opened_input = open_described_input(context, descriptor)
    if not (standardize or job.imputes):
        return opened_input
    return attach_preprocessing(opened_input, measure_preprocessing(context, opened_input, job, standardize), job)


def _group_by_class(
    context: JobContext, opened_input: OpenedInput, unlabeled: Any, is_cosine: bool
) -> tuple[np.ndarray, Dataset]:
    """Return the classes, and a dataset with their exact counts."""
    mapping = build_label_mapping(opened_input.labels, None, None, unlabeled)
    dataset = opened_input.to_dataset(context, mapping.group_of_code, len(mapping.classes), is_cosine)
    class_count = count_labeled_classes(dataset)
    if class_count < MIN_CLASSES:
        raise InputError(
            f"correct_labels needs labels of at least {MIN_CLASSES} classes, and the valid rows of {dataset.name} have "
            f"{class_count}. Pass y (--labels), or name the label column with label_column (--label-column)."
        )
    return mapping.classes, dataset


def _can_write_to_memory(context: JobContext, opened_input: OpenedInput) -> bool:
    has_ids = opened_input.store is not None and opened_input.store.has_ids
    return opened_input.in_memory and context.executor.shares_memory and not has_ids


def _create_writers(label_writer: LabelWriter) -> CorrectionWriters:
    """Add writers whose arrays are in memory if the labels are, and otherwise inside the labels' directory."""

    def create_writer(name: str, stored_values: np.ndarray) -> LabelWriter:
        labels = label_writer.target
        if isinstance(labels, np.ndarray):
            return LabelWriter(stored_values, np.empty(len(labels), stored_values.dtype))
        array = replace(labels, path=labels.path / name, dtype=stored_values.dtype)
        array.create(["row"])
        return LabelWriter(stored_values, array)

    no_values = np.empty(0, _PROBABILITY_DTYPE)
    return CorrectionWriters(
        labels=label_writer,
        given=create_writer("given", label_writer.stored_values),
        error_probability=create_writer("error_probability", no_values),
        confidence=create_writer("confidence", no_values),
    )


@dataclass(frozen=True)
class _ProbabilityArray:
    """One probability for each row. It keeps the scratch space of its chunks alive."""

    array: ChunkedArray | np.ndarray
    owner: Any
    dtype = _PROBABILITY_DTYPE
    ndim = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def chunk_rows(self) -> int:
        return cast(ChunkedArray, self.array).chunk_rows

    def __getitem__(self, rows: slice | tuple[slice, ...]) -> np.ndarray:
        return self.array[rows]

    def to_column(self) -> FloatColumn:
        return FloatColumn(self.dtype, lambda start, stop: self[start:stop])

    def to_array(self, is_lazy: bool) -> Any:
        return to_dask_array(cast(ChunkedArray, self)) if is_lazy else self[:]
