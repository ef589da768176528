"""Summaries as HTML, rendered from the Jinja2 templates in `display/templates`.

Labels, column names and file names are escaped, so they are never interpreted as markup.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lakm_scale.display.escaping import to_printable
from lakm_scale.display.templating import render_template
from lakm_scale.display.text import format_summary

ACCENT_COLOR = "#3b82c4"
_MAX_TABLE_ROWS = 10
_MAX_CELL_CHARACTERS = 40


class SummaryMixin:
    """Mixin that displays `summary()` as text in `print` and as HTML in notebooks."""

    def summary(self) -> dict[str, str]:
        raise NotImplementedError

    def _render_details_html(self) -> str:
        """Return the HTML to display next to the summary. It is inserted without escaping."""
        return ""

    def __str__(self) -> str:
        return format_summary(self.summary())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython uses only this for a `dict` subclass, and only the MIME bundle for a class with a `__repr__`."""
        printer.text(str(self))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        return render_template("summary.html", summary=self.summary(), details_html=self._render_details_html())


def render_html_table(
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    bar_values: Sequence[float],
    footer: str = "",
    name_count: int = 1,
) -> str:
    """Render rows of `name_count` names, then numbers. A bar proportional to `bar_values[i]` follows the first one."""
    return render_template(
        "bar_table.html",
        header=header,
        rows=[[to_printable(value, _MAX_CELL_CHARACTERS) for value in row] for row in rows],
        bar_values=bar_values,
        max_bar_value=max(bar_values, default=0) or 1,
        bar_color=ACCENT_COLOR,
        footer=footer,
        name_count=name_count,
    )


def render_size_table(labels: Sequence[Any], columns: Mapping[str, tuple[Sequence[float], str]]) -> str:
    """Render one row per label, or only the largest `_MAX_TABLE_ROWS` if there are more.

    `columns` maps each title to its values and their format specification. The first column holds the sizes.
    """
    sizes, _ = next(iter(columns.values()))
    indices = list(range(len(labels)))
    if omitted_count := max(len(labels) - _MAX_TABLE_ROWS, 0):
        indices = sorted(indices, key=sizes.__getitem__, reverse=True)[:_MAX_TABLE_ROWS]
    rows = [[labels[i], *(format(values[i], spec) for values, spec in columns.values())] for i in indices]
    footer = f"and {omitted_count:,} more, none larger" if omitted_count else ""
    return render_html_table(["label", *columns], rows, [sizes[i] for i in indices], footer)


def render_store_details(info: Mapping[str, Any]) -> str:
    """Render the HTML table of a store's rows per label, from its `info()`."""
    return render_size_table(info["classes"], {"rows": (info["counts"], ",")}) if info["counts"] else ""
