"""The report of a fit: what it found and what it cost, as JSON-serializable values."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from lakm_scale.algorithms.method import Solution
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.display.html import SummaryMixin, render_size_table
from lakm_scale.display.text import format_count
from lakm_scale.io.locations import Location
from lakm_scale.pipeline.fitting.class_detection import detect_class_labels
from lakm_scale.pipeline.fitting.predicted_labels import LabelMapping
from lakm_scale.pipeline.label_notes import build_spelling_note

HTML_REPORT_FILE = "report.html"  # its name in a model directory
HTML_REPORT_PREFIX = b'<!doctype html>\n<html lang="en" data-generator="lakm_scale">'  # identifies it anywhere
_MAX_LISTED_VALUES = 5  # in a note
_BYTES_PER_MEGABYTE = 1e6
_MAX_CLASS_AGREEMENT = 0.9  # predictions that agree better with the clusters are not tested for being classes


class _TableColumn(NamedTuple):
    key: str  # in `report["clusters"]`
    title: str
    format_spec: str


_CLUSTER_TABLE_COLUMNS = (
    _TableColumn("size", "rows", ","),
    _TableColumn("predicted_size", "predicted", ","),
    _TableColumn("changed_share", "changed", ".1%"),
    _TableColumn("shift", "shift", ".3g"),
)


class Report(SummaryMixin, dict[str, Any]):
    """A dictionary whose keys `docs/api.md` lists. `print` shows a summary.

    The keys are public and are stored in `report.json`. They are string literals here and in the `to_json` methods of
    phases and candidates, so renaming a Python identifier never changes one.
    """

    def to_json(self) -> dict[str, Any]:
        """Return the report as a plain dictionary."""
        return dict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Return the report that `to_json` converted, in this release or an earlier one."""
        return cls(values)

    def summary(self) -> dict[str, str]:
        """Return the title and the text of each line that `print` shows."""
        if not self:
            return {"clusters": "given centers, without a fit"}
        clusters = self["clusters"]
        lines = {
            "input": "{rows:,} x {features:,} {dtype}".format(**self["input"]),
            "clusters": f"{len(clusters['label']):,}",
            "method": self["method"],
        }
        if self["winner"] != self["method"]:
            lines["method"] += f", best start {self['winner']}"
        if self["alpha"] is not None:
            lines["alpha"] = f"{self['alpha']:.3g}"
        if self["cost"] is not None:
            lines["clusters"] += f", of {min(clusters['size']):,} to {max(clusters['size']):,} rows"
            lines["cost"] = f"{self['cost']:.8g}"
        if "assignment" in self:
            assignment = self["assignment"]
            recall = f"approximate, {assignment['recall']:.1%} exact in a sample"
            lines["labels"] = recall if assignment["is_approximate"] else "exact, which was as fast as approximate"
        if "sizes" in self:
            lines["sizes"] = (
                "{splits:,} split, {merges:,} merged; {displaced_rows:,} rows not at their nearest center".format(
                    **self["sizes"]
                )
            )
        if "outliers" in self:
            lines["outliers"] = "{rows:,} rows, beyond a radius of {radius:.8g}".format(**self["outliers"])
        if self["rows_changed"] is not None:
            changed_fraction = self["rows_changed"] / self["input"]["predicted_rows"]
            lines["changed"] = f"{self['rows_changed']:,} labels ({changed_fraction:.1%})"
        megabytes_read = self["bytes_read"] / _BYTES_PER_MEGABYTE
        passes = format_count(self["passes"], "pass")
        lines["work"] = f"{self['seconds']:.2f} s, {passes}, {megabytes_read:,.1f} MB read"
        if self["notes"]:
            lines["note"] = " ".join(self["notes"])
        return lines

    def _render_details_html(self) -> str:
        clusters = self.get("clusters", {})
        if "size" not in clusters:
            return ""
        columns = {
            column.title: (clusters[column.key], column.format_spec)
            for column in _CLUSTER_TABLE_COLUMNS
            if column.key in clusters
        }
        return render_size_table(clusters["label"], columns)


def build_report(
    method_name: str, opened_input: OpenedInput, problem: FitProblem, label_mapping: LabelMapping, solution: Solution
) -> Report:
    """Build the report of a fit whose last pass has ended."""
    profiler = problem.context.profiler
    labeling = solution.labeling
    report = Report(
        {
            "method": method_name,
            "winner": solution.initialization_name,
            "alpha": solution.alpha,
            "cost": None if labeling is None else labeling.cost,
            "input": _describe_input(opened_input, problem.dataset),
            "candidates": [candidate.to_json() for candidate in solution.candidates],
            "clusters": {"label": label_mapping.classes.tolist()},
            "rows_changed": None,
            "predictions_helped": None,
            "phases": [phase.to_json() for phase in profiler.phases],
            "seconds": profiler.elapsed_seconds,
            "passes": sum(phase.passes for phase in profiler.phases),
            "bytes_read": sum(phase.bytes_read for phase in profiler.phases),
            "notes": [],
        }
    )
    if labeling is not None:
        report["clusters"]["size"] = labeling.sizes.tolist()
    if labeling is not None and problem.config.target_recall is not None:
        report["assignment"] = {
            "target_recall": problem.config.target_recall,
            "is_approximate": labeling.recall is not None,
            "recall": 1.0 if labeling.recall is None else labeling.recall,
        }
    if solution.size_details is not None:
        report["sizes"] = solution.size_details
    if solution.init is not None:
        report["clusters"]["shift"] = np.linalg.norm(solution.centers - solution.init, axis=1).tolist()
    _add_prediction_statistics(report, problem, label_mapping.classes, solution)
    if spelling_note := build_spelling_note(label_mapping.group_labels):
        report["notes"].append(spelling_note)
    _add_input_notes(report, opened_input)
    if solution.outliers is not None:
        outliers = solution.outliers
        report["outliers"] = {"rows": outliers.row_count, "radius": outliers.radius} | outliers.details
        report["notes"] += outliers.notes
    return report


def is_html_report(path: Location) -> bool:
    """Return whether `path` is an HTML report that this package wrote, which may therefore be overwritten."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HTML_REPORT_PREFIX)) == HTML_REPORT_PREFIX


def _describe_input(opened_input: OpenedInput, dataset: Dataset) -> dict[str, Any]:
    store = opened_input.store
    is_user_store = store is not None and store.path == opened_input.name  # and not a copy in scratch space
    return {
        "store": opened_input.name if is_user_store else None,
        "labels_beside": opened_input.partitions[0].label_codes is not None,
        "weighted": dataset.is_weighted,
        "rows": dataset.n_rows,
        "features": dataset.n_features,
        "dtype": opened_input.dtype.name,
        "predicted_rows": int(dataset.group_counts[:-1].sum()),
        "unmatched_rows": opened_input.unmatched_count,
        "skipped_rows": dataset.n_rows - int(dataset.group_counts.sum()),
    }


def _add_prediction_statistics(report: Report, problem: FitProblem, classes: np.ndarray, solution: Solution) -> None:
    """Compare the predicted clusters with the final ones, if they correspond one to one."""
    predicted_sizes = problem.dataset.group_counts[:-1].astype(np.int64)
    notes = report["notes"]
    if not predicted_sizes.any():
        return
    if len(predicted_sizes) != len(classes):
        notes.append(f"The {len(predicted_sizes):,} predicted clusters were merged down to {len(classes):,}.")
        return
    report["clusters"]["predicted_size"] = predicted_sizes.tolist()
    # With `target_cluster_size`, added clusters have no predicted rows by design.
    if problem.config.target_cluster_size is None and (empty_classes := classes[predicted_sizes == 0].tolist()):
        notes.append(
            f"No row was predicted for {len(empty_classes):,} of the clusters: {_format_truncated_list(empty_classes)}."
        )
    labeling = solution.labeling
    if labeling is None or labeling.changed_counts is None:
        return
    changed_counts = labeling.changed_counts[:-1]  # the last entry counts the rows without a prediction
    report["rows_changed"] = int(changed_counts.sum())
    report["clusters"]["changed_share"] = (changed_counts / np.maximum(predicted_sizes, 1)).tolist()
    agreement = 1 - changed_counts.sum() / predicted_sizes.sum()
    chance_agreement = float(predicted_sizes / predicted_sizes.sum() @ (labeling.sizes / labeling.sizes.sum()))
    min_gain = problem.budget.selection.chance_margin * (1 - chance_agreement)
    report["predictions_helped"] = bool(agreement - chance_agreement > min_gain)
    if agreement <= _MAX_CLASS_AGREEMENT and _are_predictions_classes(solution):
        report["predictions_helped"] = False
        notes.append(
            f"The predictions look like classes, not clusters: the fit changed {1 - agreement:.0%} of them, including "
            "groups of similar rows with the same label. Its labels are clusters, not corrected classes. To correct "
            "classes, use correct_labels (lakm correct)."
        )
    elif not report["predictions_helped"] and len(classes) > 1:
        notes.append(
            f"The predictions did not help: {agreement:.0%} of them agree with the result, where chance gives "
            f"{chance_agreement:.0%}."
        )


def _are_predictions_classes(solution: Solution) -> bool:
    # Predictions that come with centers are the clusters of an earlier fit.
    if solution.sample is None or solution.init is not None:
        return False
    return detect_class_labels(solution.sample, solution.centers)


def _add_input_notes(report: Report, opened_input: OpenedInput) -> None:
    notes = report["notes"]
    table_metadata = {} if opened_input.store is None else opened_input.store.manifest.table_metadata
    if dropped_columns := table_metadata.get("dropped_columns"):
        notes.append(f"Columns left out of the features: {_format_truncated_list(dropped_columns)}.")
    if opened_input.unmatched_count:
        notes.append(f"No label has the id of {opened_input.unmatched_count:,} of the rows, which count as unlabeled.")
    if skipped_count := report["input"]["skipped_rows"]:
        notes.append(f"Skipped and labeled -1: {skipped_count:,} of the rows.")


def _format_truncated_list(values: list[Any]) -> str:
    listed = ", ".join(map(repr, values[:_MAX_LISTED_VALUES]))
    return f"{listed} and others" if len(values) > _MAX_LISTED_VALUES else listed
