"""Write the results of `reproduce` as a Markdown table, a CSV file and a plot."""

import csv
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

type ResultRow = dict[str, Any]  # one method at one (k, alpha); its keys are the columns of table.csv


class _ScoreFormat(NamedTuple):
    title: str
    mean_format: str
    std_format: str


_SCORE_FORMATS = {
    "cost": _ScoreFormat("Cost", ".4e", ".1e"),
    "cost_ratio": _ScoreFormat("Cost / reference", ".3f", ".3f"),
    "nmi": _ScoreFormat("NMI", ".3f", ".3f"),
    "ari": _ScoreFormat("ARI", ".3f", ".3f"),
    "seconds": _ScoreFormat("Seconds", ".2f", ".2f"),
}
_PLOTTED_SCORES = ("cost_ratio", "nmi", "seconds")
_PLOT_WIDTH_INCHES = 12
_SWEEP_HEIGHT_INCHES = 3.6
_PLOT_DPI = 110
_LEGEND_COLUMNS = 7  # the default methods fit on one line


def summarize_runs(records: list[dict[str, float]]) -> ResultRow:
    """Return the mean of each score over `records`, one per run, and its standard deviation as `<score>_std`."""
    summary = {}
    for name in records[0]:
        values = [record[name] for record in records]
        summary[name] = float(np.mean(values))
        summary[f"{name}_std"] = float(np.std(values))
    return summary


def write_results(output_directory: Path, rows: list[ResultRow]) -> dict[str, str | None]:
    """Write `rows` to `output_directory` and return the paths. The "plot" path is None without matplotlib."""
    markdown_path = output_directory / "table.md"
    csv_path = output_directory / "table.csv"
    plot_path = output_directory / "plot.png"
    markdown_path.write_text(format_markdown(rows), encoding="utf-8")
    with open(csv_path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    plot_path.unlink(missing_ok=True)
    if find_spec("matplotlib"):
        _write_plot(rows, plot_path)
    return {"table": str(markdown_path), "csv": str(csv_path), "plot": str(plot_path) if plot_path.exists() else None}


def format_markdown(rows: list[ResultRow]) -> str:
    """Format `rows` as one Markdown table for each sweep."""
    has_published_column = any(row["paper"] for row in rows)
    header = ["k", "alpha", "Realized alpha", "Method", *(score.title for score in _SCORE_FORMATS.values())]
    if has_published_column:
        header.append("Paper's cost / reference")
    sections = []
    for sweep, sweep_rows in _group_rows(rows, "sweep").items():
        lines = [header, ["---"] * len(header), *(_format_cells(row, has_published_column) for row in sweep_rows)]
        sections.append(f"## Varying {sweep}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines))
    return "\n".join(sections)


def _format_cells(row: ResultRow, has_published_column: bool) -> list[str]:
    cells = [str(row["k"]), f"{row['alpha']:g}", f"{row['realised_alpha']:.2f}", row["method"]]
    for name, score in _SCORE_FORMATS.items():
        cells.append(f"{row[name]:{score.mean_format}} ± {row[name + '_std']:{score.std_format}}")
    if has_published_column:
        cells.append(f"{row['paper']:.3f}" if row["paper"] else "")
    return cells


def _group_rows(rows: list[ResultRow], key: str) -> dict[Any, list[ResultRow]]:
    groups: dict[Any, list[ResultRow]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _write_plot(rows: list[ResultRow], path: Path) -> None:
    """Draw a grid with one row for each sweep and one column for each of `_PLOTTED_SCORES`."""
    from matplotlib.figure import Figure

    sweeps = _group_rows(rows, "sweep")
    figure = Figure((_PLOT_WIDTH_INCHES, _SWEEP_HEIGHT_INCHES * len(sweeps)), layout="constrained")
    axes_grid = figure.subplots(len(sweeps), len(_PLOTTED_SCORES), squeeze=False)
    for axes_row, (sweep, sweep_rows) in zip(axes_grid, sweeps.items(), strict=True):
        for axes, score in zip(axes_row, _PLOTTED_SCORES, strict=True):
            _plot_score(axes, sweep_rows, sweep, score)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=_LEGEND_COLUMNS)
    figure.savefig(path, dpi=_PLOT_DPI)


def _plot_score(axes: Any, rows: list[ResultRow], sweep: str, score: str) -> None:
    for method, method_rows in _group_rows(sorted(rows, key=lambda row: row[sweep]), "method").items():
        axes.errorbar(
            x=[row[sweep] for row in method_rows],
            y=[row[score] for row in method_rows],
            yerr=[row[f"{score}_std"] for row in method_rows],
            marker="o",
            markersize=4,
            capsize=2,
            label=method,
        )
    fixed_parameter = "k" if sweep == "alpha" else "alpha"
    axes.set(xlabel=f"{sweep}, at {fixed_parameter} = {rows[0][fixed_parameter]:g}", ylabel=_SCORE_FORMATS[score].title)
