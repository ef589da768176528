"""The five plots. Each function draws on the given axes, in the colors of the current matplotlib style."""

import io
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lakm_scale.display.escaping import to_printable
from lakm_scale.display.html import ACCENT_COLOR
from lakm_scale.display.text import format_count
from lakm_scale.errors import InputError
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.plotting import plot_data
from lakm_scale.plotting.plot_sample import PlotSample

CHANGED_COLOR = "#e8743b"
MUTED_COLOR = "#9aa3ad"
MAX_NAMED_CLUSTERS = 20  # the number of distinct colors in the palette
_MAX_CENTER_MARKERS = 3000
_LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for text with labels or column names
_LEGEND_STYLE = {"borderaxespad": 0.3, "borderpad": 0, "columnspacing": 1.2, "handlelength": 1.4, "handletextpad": 0.5}


class NotebookFigure(Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class _SizeSeries(NamedTuple):
    label: str
    row_counts: np.ndarray
    color: str


def create_axes() -> Axes:
    axes = NotebookFigure((7, 4.8), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def draw_alphas(axes: Axes, report: dict[str, Any]) -> None:
    candidates = [candidate for candidate in report["candidates"] if candidate["alpha"] is not None]
    if not candidates:
        raise InputError("This fit did not compare values of alpha.")
    alphas = [candidate["alpha"] for candidate in candidates]
    costs = [candidate["cost"] for candidate in candidates]
    method_name = to_printable(candidates[0]["name"])
    axes.plot(alphas, costs, "o-", color=ACCENT_COLOR, markersize=4, label=f"{method_name} at each alpha")
    chosen = int(np.abs(np.subtract(alphas, report["alpha"])).argmin())
    label = f"chosen: {alphas[chosen]:.3g}"
    axes.plot(alphas[chosen], costs[chosen], "o", color=CHANGED_COLOR, markersize=10, label=label)
    is_estimate = any(candidate["is_estimate"] for candidate in candidates)
    if report["cost"] is not None and not is_estimate:  # the sampling error would exceed the distance to this line
        axes.axhline(report["cost"], color=_get_text_color(), linestyle="--", linewidth=1, label="final centers")
    axes.set(xlabel="alpha", ylabel="cost")
    axes.yaxis.set_major_formatter(EngFormatter(sep="") if 1e4 < max(costs) < 1e15 else "{x:g}")
    subtitle = "estimated on a sample, so comparable only with each other" if is_estimate else "evaluated on all rows"
    _add_headings(axes, "Cost against alpha", subtitle)


def draw_agreement(axes: Axes, plot_sample: PlotSample) -> None:
    if not plot_sample.has_prediction.any():
        raise InputError("There are no predicted labels to compare with.")
    flows = plot_data.compute_flows(plot_sample, MAX_NAMED_CLUSTERS)
    n_groups = len(plot_sample.group_labels)
    row_names = _abbreviate_labels(plot_sample.group_labels[flows.groups[flows.groups < n_groups]])
    if n_groups in flows.groups:
        row_names.append("(none)")
    column_names = _abbreviate_labels(plot_sample.classes[flows.clusters])
    subtitle = f"% of each predicted cluster, in {plot_sample.describe_rows(len(plot_sample.final_clusters))}"
    if len(flows.clusters) < len(plot_sample.classes):
        column_names.append("others")
        subtitle = f"the {len(flows.clusters)} of {len(plot_sample.classes):,} with most changes; {subtitle}"
    fractions = flows.fractions[:, : len(column_names)]
    colormap = LinearSegmentedColormap.from_list("accent", [to_rgba(ACCENT_COLOR, 0), to_rgba(ACCENT_COLOR, 0.85)])
    edges = (np.arange(length + 1) - 0.5 for length in fractions.shape[::-1])
    axes.pcolormesh(*edges, fractions, cmap=colormap, norm=PowerNorm(0.5, 0, 1))
    table_size = max(fractions.shape)
    font_size = 11 if table_size <= 8 else 9 if table_size <= 14 else 7.5
    for row, column in np.argwhere(fractions >= (0.005 if table_size <= 14 else 0.025)):
        text = axes.text(column, row, f"{100 * fractions[row, column]:.0f}", ha="center", va="center", size=font_size)
        text.set_in_layout(False)
    _set_x_tick_labels(axes, column_names)
    axes.set_yticks(range(len(row_names)), row_names, size=min(font_size + 1, 10), **_LITERAL_TEXT)
    axes.set(xlabel="final cluster", ylabel="predicted cluster", ylim=(len(row_names) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    _add_headings(axes, "Predicted against final clusters", subtitle)


def draw_projection(
    axes: Axes, plot_sample: PlotSample, centers: np.ndarray, clusters: np.ndarray, feature_names: Sequence[str]
) -> None:
    """Draw the rows and centers of the clusters whose indices are in `clusters`."""
    shows_all_clusters = len(clusters) == len(centers)
    member_mask = np.isin(plot_sample.final_clusters, clusters) | shows_all_clusters
    rows = plot_sample.select_plot_rows(member_mask)
    if not len(rows):
        raise InputError("The sample contains no row of these clusters.")
    subtitle = plot_sample.describe_rows(len(rows), is_subset=len(rows) < int(member_mask.sum()))
    plane = _map_to_plane(plot_sample.points[rows].astype(np.float64), centers[clusters], feature_names)
    points = plane.points
    inlier_mask = plot_sample.final_clusters[rows] >= 0
    low, high = _compute_robust_range(points[inlier_mask] if inlier_mask.any() else points, plane.centers)
    if clipped_count := ((points < low) | (points > high)).any(axis=1).sum():
        points = points.clip(low, high)
        subtitle = f"{subtitle}, with {clipped_count:,} clipped to the edge"
    if len(clusters) <= MAX_NAMED_CLUSTERS:
        colors = np.tile(to_rgba(MUTED_COLOR), (len(centers), 1))
        colors[clusters] = mpl.colormaps["tab20"](np.r_[0:20:2, 1:20:2][: len(clusters)])
        _scatter_rows(axes, plot_sample, rows, points, colors)
        _annotate_centers(axes, plane.centers, _abbreviate_labels(plot_sample.classes[clusters]), colors[clusters])
    else:
        _scatter_rows(axes, plot_sample, rows, points, None)
        x, y = plane.centers[:: -(-len(clusters) // _MAX_CENTER_MARKERS)].T
        axes.scatter(x, y, s=7, color=_get_text_color(), lw=0, label="center")
    axes.set_xlabel(to_printable(plane.x_label, 40), **_LITERAL_TEXT)
    axes.set_ylabel(to_printable(plane.y_label, 40), **_LITERAL_TEXT)
    if not shows_all_clusters:
        subtitle = f"{len(clusters):,} of {len(centers):,} clusters; {subtitle}"
    _add_headings(axes, "Rows and centers", subtitle)


def _map_to_plane(points: np.ndarray, centers: np.ndarray, feature_names: Sequence[str]) -> plot_data.PlaneProjection:
    """Project more than two features, keep two as they are, and add vertical jitter to a single one."""
    if len(feature_names) > 2:
        return plot_data.project_to_plane(points, centers)
    if len(feature_names) == 2:
        return plot_data.PlaneProjection(points, centers, *feature_names)
    jitter = np.random.default_rng(0).uniform(-1, 1, len(points))
    padded_centers = np.pad(centers, ((0, 0), (0, 1)))
    return plot_data.PlaneProjection(np.column_stack([points, jitter]), padded_centers, feature_names[0], "jitter")


def _scatter_rows(
    axes: Axes, plot_sample: PlotSample, rows: np.ndarray, points: np.ndarray, cluster_colors: np.ndarray | None
) -> None:
    """Color the rows by cluster or, if `cluster_colors` is None, by whether their label changed."""
    final_clusters = plot_sample.final_clusters[rows]
    is_changed = plot_sample.is_changed[rows]
    marker_area = np.clip(20_000 / len(rows), 7, 22)

    def scatter_series(mask: np.ndarray, label: str, color: Any, clusters: np.ndarray | None, **style: Any) -> None:
        if not mask.any():
            return
        row_colors = color
        legend_color = color
        if cluster_colors is not None and clusters is not None:
            row_colors = cluster_colors[clusters[mask]]
            legend_color = MUTED_COLOR
        x, y = points[mask].T
        axes.scatter(x, y, color=row_colors, rasterized=True, **style)
        axes.scatter([], [], color=legend_color, label=label, **{**style, "s": 24})

    kept_label = "row" if plot_sample.cluster_of_group is None else "label kept"
    changed_label = "label changed" if cluster_colors is None else "label changed, in its predicted color"
    is_kept = (final_clusters >= 0) & ~is_changed
    predicted_clusters = plot_sample.predicted_clusters[rows]
    scatter_series(is_kept, kept_label, ACCENT_COLOR, final_clusters, s=marker_area, alpha=0.45, lw=0)
    scatter_series(
        is_changed, changed_label, CHANGED_COLOR, predicted_clusters, s=1.3 * marker_area, marker="x", lw=0.9
    )
    scatter_series(final_clusters < 0, "outlier", _get_text_color(), None, s=30, marker="+", lw=1)


def _annotate_centers(axes: Axes, positions: np.ndarray, names: list[str], colors: np.ndarray) -> None:
    """Label the centers. Long names would cover the rows, so they are replaced by letters and listed in a key."""
    tags = names if max(map(len, names)) <= 6 else list(string.ascii_uppercase[: len(names)])
    for (x, y), tag, color in zip(positions, tags, colors, strict=True):
        box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": color, "linewidth": 1.8}
        axes.text(x, y, tag, ha="center", va="center", color="black", size=9, bbox=box, **_LITERAL_TEXT)
    if tags is not names:
        key = "\n".join(f"{tag}: {name}" for tag, name in zip(tags, names, strict=True))
        axes.text(1.02, 1, key, transform=axes.transAxes, va="top", size=8.5, **_LITERAL_TEXT)
    axes.update_datalim(positions)
    axes.scatter([], [], s=70, marker="s", facecolor="white", edgecolor=MUTED_COLOR, lw=1.8, label="center")


def draw_window(
    axes: Axes, plot_sample: PlotSample, model: FittedModel, cluster: int, feature: int, feature_name: str
) -> None:
    member_mask = plot_sample.predicted_clusters == cluster
    center = model.centers[cluster, feature]
    values = plot_sample.points[member_mask, feature].astype(np.float64)
    weights = plot_sample.sampling_weights[member_mask]
    is_changed = plot_sample.is_changed[member_mask]
    has_predictions = plot_sample.cluster_of_group is not None
    is_weighted = plot_sample.user_weights is not None
    window = None
    if has_predictions:
        window = plot_data.find_retained_window(model, values, weights if is_weighted else None, center)
    mean = np.average(values, weights=weights)
    edges = _choose_bin_edges(values, [center, mean, *((window.low, window.high) if window else ())])
    baseline = np.zeros(len(edges) - 1)
    for mask, color, label in (
        (~is_changed, ACCENT_COLOR, "label kept" if has_predictions else "rows"),
        (is_changed, CHANGED_COLOR, "label changed"),
    ):
        if mask.any():
            heights, _ = np.histogram(values[mask].clip(edges[0], edges[-1]), edges, weights=weights[mask])
            axes.stairs(baseline + heights, edges, baseline=baseline, fill=True, color=color, linewidth=0, label=label)
            baseline = baseline + heights
    if window:
        label = f"kept window, {window.fraction:.0%}" if window.is_method_window else f"densest {window.fraction:.0%}"
        padding = 0.5 if _are_integers(values) else 0
        low = window.low - padding
        high = window.high + padding
        axes.axvspan(low, high, facecolor=to_rgba(MUTED_COLOR, 0.25), edgecolor=MUTED_COLOR, zorder=0, label=label)
        axes.axvspan(low, high, fill=False, edgecolor=MUTED_COLOR, linewidth=1.2)
    axes.axvline(center, color=_get_text_color(), linewidth=1.6, label="center")
    if has_predictions:
        axes.axvline(mean, color=_get_text_color(), linewidth=1.2, linestyle=":", label="untrimmed mean")
    axes.set_xlabel(to_printable(feature_name, 40), **_LITERAL_TEXT)
    _format_count_axis(axes, "weight" if is_weighted else "rows" if plot_sample.is_complete else "rows, estimated")
    (cluster_name,) = _abbreviate_labels(plot_sample.classes[[cluster]])
    subtitle = plot_sample.describe_rows(len(values))
    if clipped_count := int(((values < edges[0]) | (values > edges[-1])).sum()):
        subtitle += f"; the outer bins include {clipped_count:,} out of range"
    _add_headings(axes, f"One feature of {'predicted ' if has_predictions else ''}cluster {cluster_name}", subtitle)


def _compute_robust_range(values: np.ndarray, required_values: Any) -> tuple[Any, Any]:
    """Return per-column lower and upper limits that contain `required_values` and all `values` except outliers."""
    low, high = np.quantile(values, [0.02, 0.98], axis=0)
    lower_limit = np.minimum(2 * low - high, np.min(required_values, axis=0))
    upper_limit = np.maximum(2 * high - low, np.max(required_values, axis=0))
    return lower_limit, upper_limit


def _choose_bin_edges(values: np.ndarray, required_values: list[float]) -> np.ndarray:
    minimum = min(values.min(), *required_values)
    maximum = max(values.max(), *required_values)
    low, high = np.clip(_compute_robust_range(values, required_values), minimum, maximum)
    n_bins = int(np.clip(2 * np.sqrt(len(values)), 10, 50))
    if _are_integers(values):  # every bin must span the same number of integers
        step = max(np.ceil((high - low) / n_bins), 1)
        return np.arange(np.floor(low) - 0.5, np.ceil(high) + step, step)
    margin = 1e-9 * max(-low, high) if high > low else 0.1 * abs(high)
    return np.linspace(low - margin, high + margin, n_bins + 1)


def _are_integers(values: np.ndarray) -> bool:
    return bool((values == values.round()).all() and np.abs(values).max() < 2**40)


def draw_sizes(
    axes: Axes, classes: np.ndarray, final_sizes: np.ndarray, predicted_sizes: np.ndarray | None, accuracy_note: str
) -> None:
    all_series = [_SizeSeries("final", final_sizes, ACCENT_COLOR)]
    if predicted_sizes is not None:
        all_series.insert(0, _SizeSeries("predicted", predicted_sizes, MUTED_COLOR))
    shows_names = len(classes) <= MAX_NAMED_CLUSTERS
    bar_width = 0.8 / len(all_series)
    for index, series in enumerate(all_series):
        positions = np.arange(len(series.row_counts))
        if shows_names:
            bar_positions = positions + (index + 0.5) * bar_width - 0.4
            axes.bar(bar_positions, series.row_counts, bar_width, color=series.color, label=series.label)
        else:
            axes.plot(positions + 1, np.sort(series.row_counts)[::-1], color=series.color, lw=2, label=series.label)
    if shows_names:
        _set_x_tick_labels(axes, _abbreviate_labels(classes))
    else:
        axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="cluster" if shows_names else "clusters, from largest to smallest")
    _format_count_axis(axes, "rows")
    if final_sizes.max() > 50 * max(np.quantile(final_sizes, 0.1), 1):
        axes.set_yscale("symlog", linthresh=1, linscale=0.3)
        axes.set_ylabel("rows, on a log scale")
        axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_ylim(bottom=0)
    empty_text = "" if final_sizes.all() else f", {(final_sizes == 0).sum():,} empty"
    range_text = f"of {final_sizes.min():,.0f} to {final_sizes.max():,.0f} rows"
    subtitle = f"{format_count(len(classes), 'cluster')}{empty_text}, {range_text}; {accuracy_note}"
    _add_headings(axes, "Cluster sizes", subtitle)


def _get_text_color() -> Any:
    return mpl.rcParams["text.color"]


def _abbreviate_labels(labels: np.ndarray) -> list[str]:
    """Elide the middle of long labels, since labels with a common prefix usually differ in their suffix."""
    texts = [to_printable(label) for label in labels.tolist()]
    return [text if len(text) <= 18 else f"{text[:9]}…{text[-8:]}" for text in texts]


def _set_x_tick_labels(axes: Axes, names: list[str]) -> None:
    would_overlap = len(names) * (max(map(len, [*names[:-1], names[-1][:4]])) + 1) > (64 if len(names) <= 14 else 88)
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if would_overlap else {}
    axes.set_xticks(range(len(names)), names, size=10 if len(names) <= 14 else 8, **rotation, **_LITERAL_TEXT)


def _format_count_axis(axes: Axes, title: str) -> None:
    axes.set_ylabel(title)
    if title != "weight":
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter("{x:,.0f}")


def _add_headings(axes: Axes, title: str, subtitle: str) -> None:
    """Add the title, the subtitle and, for several series, a legend, above the axes so that they cover no data."""
    handles, _ = axes.get_legend_handles_labels()
    has_legend = len(handles) > 1
    if has_legend:
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1.01), ncols=len(handles), frameon=False, fontsize=9, **_LEGEND_STYLE
        )
    offset_points = 26 if has_legend else 8
    axes.annotate(
        subtitle, (0, 1), (0, offset_points), xycoords="axes fraction", textcoords="offset points", size=9, alpha=0.75
    )
    axes.set_title(title, loc="left", weight="bold", y=1, pad=offset_points + 15, **_LITERAL_TEXT)
