"""`LabelCorrection`, the result of `correct_labels`, and the statistics in it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lakm_scale.algorithms.label_correction.corrector import CorrectionPlan, Corrector
from lakm_scale.algorithms.label_correction.passes import CorrectionScan
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.execution.context import JobContext
from lakm_scale.pipeline.correction.presentation import CorrectionDisplayMixin
from lakm_scale.pipeline.correction.tables import build_confusion_columns, read_row_keys
from lakm_scale.pipeline.label_notes import build_spelling_note

MAX_DENSE_TRANSITION_CLASSES = 1024

STATUS_NOTES = {
    "corrected": None,
    "overlapping": (
        "No label was changed: the classes overlap even where they are most distinct, so wrong labels cannot be told "
        "from hard rows. The error probabilities rank the rows, but are lower bounds."
    ),
    "uninformative": (
        "No label was changed or filled in: the features do not predict the labels significantly better than the "
        "class frequencies do. Check that the labels are paired with the right rows, or add rows or features."
    ),
}


@dataclass(frozen=True, eq=False)
class LabelCorrection(CorrectionDisplayMixin):
    """The result of `correct_labels`.

    The first three attributes have one value for each row, in input order. They are NumPy arrays for an input in
    memory, and otherwise Dask arrays.

    Attributes
    ----------
    labels : array of shape (n_samples,)
        The most probable class. -1 for a row that had no label and got none.
    error_probability : float32 array of shape (n_samples,)
        The probability that the given label is wrong. NaN for a row without a label, and for a skipped row.
    confidence : float32 array of shape (n_samples,)
        The probability that the value in `labels` is right.
    classes : ndarray of shape (n_classes,)
        The sorted distinct labels.
    transition_matrix : float64 array of shape (n_classes, n_classes)
        `[i, j]` is the estimated fraction of the rows of true class `classes[i]` that were labeled `classes[j]`. It is
        a `scipy.sparse.csr_array` for more than 1,024 classes.
    summary : pyarrow.Table
        One row for each class: `label`, `rows`, `error_rate`, `changed`, `filled`, `corrected_rows`, and
        `confused_with_1` to `confused_rows_3`.
    confusions : pyarrow.Table
        `given`, `corrected` and `rows` for each kind of change, most frequent first.
    examples : pyarrow.Table
        `row`, any `id`, `given`, `corrected` and `error_probability` of up to 10 changed rows of each given class.
    report : dict
        JSON values: the `status`, its `note`, the totals, the tuned weights and the time of each phase.
    """

    labels: Any = field(repr=False)
    error_probability: Any = field(repr=False)
    confidence: Any = field(repr=False)
    classes: np.ndarray = field(repr=False)
    transition_matrix: Any = field(repr=False)
    summary: pa.Table = field(repr=False)
    confusions: pa.Table = field(repr=False)
    examples: pa.Table = field(repr=False)
    report: dict[str, Any] = field(repr=False)

    def __repr__(self) -> str:
        names = ("status", "rows", "changed_rows", "filled_rows")
        return f"LabelCorrection({', '.join(f'{name}={self.report[name]!r}' for name in names)})"


def get_status(corrector: Corrector) -> str:
    """Return a key of STATUS_NOTES."""
    if not corrector.is_informative:
        return "uninformative"
    return "corrected" if corrector.noise.has_plateau else "overlapping"


def build_transition_matrix(scan: CorrectionScan, n_classes: int) -> Any:
    """Normalize the expected counts. A class that no row is likely to have gets a row of the identity."""
    true_classes, given = np.divmod(scan.transition_pairs, n_classes)
    totals = np.bincount(true_classes, scan.transition_counts, n_classes)
    empty_classes = np.flatnonzero(totals == 0)
    values = np.append(scan.transition_counts / totals[true_classes], np.ones(len(empty_classes)))
    indices = (np.append(true_classes, empty_classes), np.append(given, empty_classes))
    if n_classes > MAX_DENSE_TRANSITION_CLASSES:
        from scipy.sparse import csr_array

        return csr_array((values, indices), shape=(n_classes, n_classes))
    matrix = np.zeros((n_classes, n_classes))
    matrix[indices] = values
    return matrix


def build_summary(scan: CorrectionScan, classes: np.ndarray) -> pa.Table:
    row_counts, changed_counts = scan.changes.counts
    columns = {
        "label": classes,
        "rows": row_counts,
        "error_rate": scan.expected_errors / np.maximum(row_counts, 1),
        "changed": changed_counts,
        "filled": scan.filled_counts,
        "corrected_rows": scan.corrected_counts,
    }
    return pa.table(columns | build_confusion_columns(scan.changes, classes))


def build_confusions(scan: CorrectionScan, classes: np.ndarray) -> pa.Table:
    changes = scan.changes
    order = np.lexsort((changes.confusion_pairs, -changes.confusion_counts))
    given, corrected = np.divmod(changes.confusion_pairs[order], len(classes))
    return pa.table({"given": classes[given], "corrected": classes[corrected], "rows": changes.confusion_counts[order]})


def build_examples(
    context: JobContext, opened_input: OpenedInput, scan: CorrectionScan, classes: np.ndarray
) -> pa.Table:
    examples = scan.changes.suspects
    columns = {
        "row": examples["row"],
        **read_row_keys(context, opened_input, examples["row"]),
        "given": classes[examples["given"]],
        "corrected": classes[examples["suggested"]],
        "error_probability": examples["score"].astype(np.float32),
    }
    return pa.table(columns)


def build_report(
    context: JobContext,
    n_rows: int,
    plan: CorrectionPlan,
    corrector: Corrector,
    scan: CorrectionScan,
    classes: np.ndarray,
) -> dict[str, Any]:
    row_counts, changed_counts = scan.changes.counts
    status = get_status(corrector)
    widths = corrector.collector.budget.kernel_widths
    predictor_names = [*(f"votes_{width:g}" for width in widths), "discriminant", "class_frequency"]
    phases = context.profiler.phases
    return {
        "status": status,
        "note": " ".join(filter(None, [STATUS_NOTES[status], build_spelling_note(classes)])) or None,
        "rows": n_rows,
        "labeled_rows": int(row_counts.sum()),
        "changed_rows": int(changed_counts.sum()),
        "filled_rows": int(scan.filled_counts.sum()),
        "error_rate": float(scan.expected_errors.sum() / row_counts.sum()),
        "agreement": corrector.agreement,
        "method": "neighbors" if plan.uses_row_cells else "clusters",
        "cells": plan.n_cells,
        "predictor_weights": dict(zip(predictor_names, corrector.class_model.weights.tolist(), strict=True)),
        "passes": sum(phase.passes for phase in phases),
        "phases": [phase.to_json() for phase in phases],
    }
