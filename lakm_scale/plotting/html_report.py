"""Render a report and its plots as one self-contained HTML page that follows the reader's color scheme."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib.style

from lakm_scale.errors import InputError
from lakm_scale.pipeline.report import Report
from lakm_scale.pipeline.report_page import render_page
from lakm_scale.plotting.cluster_profiles import ClusterProfiles

_TEXT_COLOR = "#1f2328"  # the page's style sheet replaces it with the current text color
_PLOT_STYLE = {
    "svg.fonttype": "none",  # keep text as text: it is searchable, and the browser has fonts for every script
    "svg.hashsalt": "lakm",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _TEXT_COLOR),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), "#8b949e"),
}
_CAPTIONS = {
    "sizes": "The number of rows nearest each final center, and the number predicted for it, if any.",
    "agreement": "The final clusters of the rows of each predicted cluster. Off-diagonal rows are nearer another "
    "center. If the predictions are classes, that does not make them wrong.",
    "projection": "With more than two features, this is the plane of the centers' first two principal components. "
    "Clusters that overlap here may be separated in other directions.",
    "neighbours": "One cluster and its nearest neighbors, projected on their own principal components. Gray crosses "
    "were predicted for more distant clusters.",
    "window": "One coordinate of one center, among the values of its cluster. A shaded interval is the window that a "
    "per-dimension method kept or, for other methods, the densest 1 - alpha of the values.",
    "alphas": "Alpha is the fraction of wrong predictions that a method tolerates. The candidate with the lowest cost "
    "is chosen, and any refinement lowers the cost further.",
}


class _RenderedFigure(NamedTuple):
    svg: str
    caption: str


def render_report(
    title: str, report: Report, plot_methods: Sequence[Callable[[], Any]], profiles: ClusterProfiles | None
) -> bytes:
    """Return the page as UTF-8. A method of `Plots` that raises `InputError` is omitted, and the page says why."""
    figures = []
    omission_reasons = []
    with matplotlib.style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        for plot_method in plot_methods:
            try:
                figures.append(_RenderedFigure(_render_svg(plot_method()), _CAPTIONS[plot_method.__name__]))
            except InputError as error:
                omission_reasons.append(str(error))
    return render_page(
        "report.html",
        title=title,
        text_color=_TEXT_COLOR,
        summary_html=report._repr_html_(),
        figures=figures,
        profiles=profiles,
        phases=report["phases"],
        omission_reasons=list(dict.fromkeys(omission_reasons)),
    )


def _render_svg(figure: Any) -> str:
    """Return the `svg` element, without the XML prolog and metadata."""
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", dpi=150, transparent=True, metadata=empty_metadata)
    return "<svg" + buffer.getvalue().partition("<svg")[2]
