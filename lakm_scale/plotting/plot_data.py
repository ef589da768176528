"""Compute the plotted quantities: flows between clusters, a 2-D projection, and the window that a method retained."""

from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.retained_weights import trim_weights
from lakm_scale.algorithms.method import WindowRule
from lakm_scale.kernels.assignment.projection import compute_principal_directions
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.pipeline.parameters import AugmentedParameters
from lakm_scale.plotting.plot_sample import PlotSample


class ClusterFlows(NamedTuple):
    """A row-normalized contingency table.

    `fractions[i, j]` of predicted cluster `groups[i]` is assigned to final cluster `clusters[j]`. An additional last
    column holds the fraction assigned to all other clusters.
    """

    groups: np.ndarray
    clusters: np.ndarray
    fractions: np.ndarray


def compute_flows(plot_sample: PlotSample, max_clusters: int) -> ClusterFlows:
    """Tabulate all clusters or, if there are more than `max_clusters`, those connected by the largest flows."""
    n_clusters = len(plot_sample.classes)
    n_groups = len(plot_sample.group_labels)
    cluster_of_group = plot_sample.cluster_of_group
    pair_codes = plot_sample.predicted_groups.astype(np.int64) * n_clusters + plot_sample.final_clusters
    pairs, pair_of_row = np.unique(pair_codes, return_inverse=True)
    pair_weights = np.bincount(pair_of_row, plot_sample.sampling_weights)
    pair_groups, pair_clusters = np.divmod(pairs, n_clusters)
    order = np.argsort(-pair_weights, kind="stable")
    order = order[pair_groups[order] < n_groups]
    if cluster_of_group is None:
        groups = _select_first_distinct(pair_groups[order], max_clusters)
        clusters = _select_first_distinct(pair_clusters[order], max_clusters)
    else:
        origins = cluster_of_group[pair_groups[order]]
        destinations = pair_clusters[order]
        endpoints = np.stack([origins, destinations], axis=1)[np.argsort(origins == destinations, kind="stable")]
        if n_clusters <= max_clusters:
            clusters = np.arange(n_clusters)
        else:
            clusters = _select_first_distinct(endpoints.ravel(), max_clusters)
        groups = np.flatnonzero(np.isin(cluster_of_group, clusters) & np.isin(np.arange(n_groups), pair_groups))
    if not plot_sample.has_prediction.all():
        groups = np.append(groups, n_groups)
    row_of_group = np.full(n_groups + 1, len(groups))
    row_of_group[groups] = np.arange(len(groups))
    column_of_cluster = np.full(n_clusters, len(clusters))
    column_of_cluster[clusters] = np.arange(len(clusters))
    table = np.zeros((len(groups) + 1, len(clusters) + 1))
    np.add.at(table, (row_of_group[pair_groups], column_of_cluster[pair_clusters]), pair_weights)
    return ClusterFlows(groups, clusters, table[:-1] / table[:-1].sum(axis=1, keepdims=True))


def _select_first_distinct(values: np.ndarray, count: int) -> np.ndarray:
    _, first_indices = np.unique(values, return_index=True)
    return np.sort(values[np.sort(first_indices)[:count]])


class PlaneProjection(NamedTuple):
    points: np.ndarray  # (n_rows, 2)
    centers: np.ndarray  # (n_clusters, 2)
    x_label: str
    y_label: str


def project_to_plane(points: np.ndarray, centers: np.ndarray) -> PlaneProjection:
    """Project on the centers' first two principal components. If their rank is below 2, `points` supply the rest."""
    origin = centers.mean(axis=0)
    points = points - origin
    centers = centers - origin
    center_subset = centers[:: -(-len(centers) // 2048)]
    scaled = [rows * weight / (np.abs(rows).max() or 1) for rows, weight in ((center_subset, 1), (points, 1e-4))]
    directions = compute_principal_directions(np.concatenate(scaled), 2)
    return PlaneProjection(points @ directions.T, centers @ directions.T, "first direction", "second direction")


class RetainedWindow(NamedTuple):
    low: float
    high: float
    fraction: float  # of the cluster's total weight
    is_method_window: bool  # whether the method used this window; otherwise it is the densest interval


def find_retained_window(
    model: FittedModel, values: np.ndarray, weights: np.ndarray | None, center: float
) -> RetainedWindow | None:
    """Find the window of one predicted cluster's `values` in one feature, or return None if the fit has no alpha.

    A fit does not record its windows. The window's weight follows from alpha, and `center` is its mean or median,
    so it is recovered as the window of that weight whose statistic is nearest `center`.
    """
    if (alpha := model.report["alpha"]) is None:
        return None
    rule = _get_window_rule(model, len(values))
    order = np.argsort(values)
    values = values[order]
    sorted_weights = np.ones(len(values)) if weights is None else weights[order]
    cumulative_weights = np.append(0, np.cumsum(sorted_weights))
    total_weight = cumulative_weights[-1]
    trimmed_fraction = alpha if rule is None else alpha * rule.alpha_factor
    retained_weight = float(trim_weights(total_weight, weights is not None, trimmed_fraction))
    stops = np.searchsorted(cumulative_weights, cumulative_weights[:-1] + retained_weight * (1 - 1e-12))
    stops = stops.clip(min=np.arange(len(values)) + 1)
    starts = np.flatnonzero(stops <= len(values))
    stops = stops[starts]
    center_errors = np.zeros(len(starts))
    if rule is not None and rule.selection == "median":
        middle_weights = (cumulative_weights[starts] + cumulative_weights[stops]) / 2
        center_errors = values[np.searchsorted(cumulative_weights, middle_weights).clip(1, len(values)) - 1] - center
    elif rule is not None and rule.selection == "mean":
        sums = np.append(0, np.cumsum(sorted_weights * (values - center)))
        center_errors = (sums[stops] - sums[starts]) / (cumulative_weights[stops] - cumulative_weights[starts])
    best = np.lexsort((values[stops - 1] - values[starts], np.abs(center_errors)))[0]
    return RetainedWindow(
        values[starts[best]], values[stops[best] - 1], retained_weight / total_weight, rule is not None
    )


def _get_window_rule(model: FittedModel, cluster_size: int) -> WindowRule | None:
    """Return how the method selects its window, or None if the centers are not statistics of windows."""
    parameters = model.parameters
    if not isinstance(parameters, AugmentedParameters) or parameters.should_refine or model.objective.is_spherical:
        return None
    get_window_rule = parameters.get_method().get_window_rule
    return None if get_window_rule is None else get_window_rule(parameters.eps, cluster_size)
