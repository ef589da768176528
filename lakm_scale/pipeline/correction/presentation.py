"""Show a `LabelCorrection` as text, in a notebook and as an HTML page. None of them reads the input."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.display.html import render_html_table
from lakm_scale.display.templating import render_template
from lakm_scale.display.text import format_count, format_summary
from lakm_scale.io.locations import LocationLike
from lakm_scale.pipeline.report_page import render_page, resolve_report_location, write_page

_MAX_NOTEBOOK_CONFUSIONS = 10
_MAX_PAGE_CONFUSIONS = 15
_MAX_MATRIX_CLASSES = 16  # more columns do not fit in half of the page
_MAX_EXPANDED_CLASSES = 30  # the others are in a collapsed table
_MAX_EXAMPLES = 20


class _MatrixRow(NamedTuple):
    label: Any
    fractions: list[float]  # one for each displayed class
    other_fraction: float  # of all other classes


class CorrectionDisplayMixin:
    """The display methods of `LabelCorrection`, which documents the attributes."""

    classes: np.ndarray
    transition_matrix: Any
    summary: pa.Table
    confusions: pa.Table
    examples: pa.Table
    report: dict[str, Any]

    def save_report(
        self, path: LocationLike, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write the confusions, the transition matrix, example rows and every class as one self-contained HTML page.

        Parameters
        ----------
        path : str or path-like
            Local path or URL, ending in .html or .htm.
        overwrite : bool, default False
            Whether to replace an existing report page. Other files are never replaced.
        storage_options : dict, optional
            fsspec options for a URL.
        """
        write_page(resolve_report_location(path, storage_options), self._render_page, overwrite)

    def format_totals(self) -> dict[str, str]:
        """Return the title and the text of the lines on changed, missing and wrong labels."""
        report = self.report
        lines = {"changed": f"{report['changed_rows']:,} of {report['labeled_rows']:,} labels"}
        if missing_count := report["rows"] - report["labeled_rows"]:
            lines["filled in"] = f"{report['filled_rows']:,} of {missing_count:,} missing labels"
        if report["status"] == "corrected":
            lines["wrong before"] = f"about {report['error_rate']:.1%}"
        return lines

    def __str__(self) -> str:
        return format_summary(self._summarize())

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        return self._render_summary(self._render_confusions(_MAX_NOTEBOOK_CONFUSIONS))

    def _summarize(self) -> dict[str, str]:
        report = self.report
        seconds = sum(phase["seconds"] for phase in report["phases"])
        lines = {
            "input": f"{format_count(report['rows'], 'row')}, {format_count(len(self.classes), 'class')}",
            **self.format_totals(),
            "method": report["method"],
            "work": f"{seconds:.2f} s, {format_count(report['passes'], 'pass')}",
        }
        if report["note"] is not None:
            lines["note"] = report["note"]
        return lines

    def _render_summary(self, details_html: str) -> str:
        return render_template("summary.html", summary=self._summarize(), details_html=details_html)

    def _render_confusions(self, max_count: int) -> str:
        """Render the most frequent changes, or nothing if no label changed."""
        confusions = self.confusions.slice(0, max_count).to_pylist()
        if not confusions:
            return ""
        rows = [[entry["given"], entry["corrected"], f"{entry['rows']:,}"] for entry in confusions]
        row_counts = [entry["rows"] for entry in confusions]
        omitted_count = self.report["changed_rows"] - sum(row_counts)
        footer = f"and {format_count(omitted_count, 'row')} in other pairs" if omitted_count else ""
        return render_html_table(["given", "corrected", "rows"], rows, row_counts, footer, name_count=2)

    def _render_page(self) -> bytes:
        class_order = np.argsort(-self.summary["changed"].to_numpy(), kind="stable")
        class_rows = self.summary.take(class_order).to_pylist()
        # Under another status the rates are lower bounds or meaningless.
        has_estimates = self.report["status"] == "corrected"
        return render_page(
            "correction.html",
            phases=self.report["phases"],
            title="Label correction",
            summary_html=self._render_summary(""),
            confusions_html=self._render_confusions(_MAX_PAGE_CONFUSIONS),
            has_estimates=has_estimates,
            matrix_rows=self._build_matrix_rows(self._select_matrix_classes(class_order)) if has_estimates else [],
            class_count=len(class_rows),
            expanded_classes=class_rows[:_MAX_EXPANDED_CLASSES],
            collapsed_classes=class_rows[_MAX_EXPANDED_CLASSES:],
            has_filled_rows=self.report["filled_rows"] > 0,
            examples=self._select_examples(),
        )

    def _select_matrix_classes(self, class_order: np.ndarray) -> list[int]:
        """Return the sorted indices of the classes in the most frequent confusions, then of those in `class_order`."""
        confusions = self.confusions.slice(0, _MAX_MATRIX_CLASSES).to_pylist()
        labels = [entry[column] for entry in confusions for column in ("given", "corrected")]
        index_of_label = {label: index for index, label in enumerate(self.summary["label"].to_pylist())}
        indices = [*(index_of_label[label] for label in labels), *class_order[:_MAX_MATRIX_CLASSES].tolist()]
        return sorted(list(dict.fromkeys(indices))[:_MAX_MATRIX_CLASSES])

    def _build_matrix_rows(self, indices: list[int]) -> list[_MatrixRow]:
        matrix = self.transition_matrix[np.ix_(indices, indices)]
        if not isinstance(matrix, np.ndarray):
            matrix = matrix.toarray()
        return [
            _MatrixRow(label, fractions, max(1 - sum(fractions), 0))
            for label, fractions in zip(self.classes[indices].tolist(), matrix.tolist(), strict=True)
        ]

    def _select_examples(self) -> list[dict[str, Any]]:
        """Return the best example of each given class, then the second best and so on, grouped by that class."""
        examples_of_class: dict[Any, list[dict[str, Any]]] = {}
        for example in self.examples.to_pylist():
            class_examples = examples_of_class.setdefault(example["given"], [])
            class_examples.append(example | {"rank": len(class_examples)})
        ranked = sorted(
            (example for class_examples in examples_of_class.values() for example in class_examples),
            key=lambda example: example["rank"],
        )
        return sorted(ranked[:_MAX_EXAMPLES], key=lambda example: example["given"])
