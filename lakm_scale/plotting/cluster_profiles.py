"""What sets each cluster apart, and its rows nearest the center, from the sample of the plots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lakm_scale.display.escaping import to_printable
from lakm_scale.pipeline.fitted_model import FittedModel
from lakm_scale.plotting.plot_sample import PlotSample

_MAX_CLUSTERS = 24
_FEATURES_PER_CLUSTER = 3
_ROWS_PER_CLUSTER = 3
_MAX_NAME_CHARACTERS = 28
_MAX_BATCH_VALUES = 2**17  # converted to float64 at once


class FeatureProfile(NamedTuple):
    """One feature of a cluster. Values are in the units of the input."""

    name: str
    center: float
    mean: float  # of all rows
    score: float  # center minus mean, in standard deviations of all rows
    row_values: list[float]  # in each of the nearest rows


class ClusterProfile(NamedTuple):
    label: str
    size: int | None  # None if the fit computed no labels
    features: list[FeatureProfile]  # by decreasing absolute score
    row_names: list[str]  # of the nearest rows: their ids, or else their row numbers


class ClusterProfiles(NamedTuple):
    clusters: list[ClusterProfile]  # by decreasing size
    omitted_count: int
    row_source: str  # whether the rows are a sample
    is_normalized: bool  # whether the values are those of rows that were scaled to length 1


def build_cluster_profiles(model: FittedModel, sample: PlotSample, feature_names: Sequence[str]) -> ClusterProfiles:
    """Profile the largest `_MAX_CLUSTERS` clusters. Outliers do not count toward the means and standard deviations."""
    inliers = np.flatnonzero(sample.final_clusters >= 0)
    sizes = model.report["clusters"].get("size")
    sampled_sizes = np.bincount(sample.final_clusters[inliers], sample.sampling_weights[inliers], len(model.classes))
    clusters = np.argsort(-np.asarray(sampled_sizes if sizes is None else sizes), kind="stable")[:_MAX_CLUSTERS]
    means, deviations = _measure_features(sample, inliers)
    user_means = model.restore_units(means)
    profiles = []
    for cluster in clusters:
        center = model.centers[cluster]
        user_center = model.restore_units(center)
        scores = np.divide(center - means, deviations, out=np.zeros_like(means), where=deviations > 0)
        rows = _find_nearest_rows(model, sample, cluster)
        user_rows = model.restore_units(sample.points[rows])
        features = [
            FeatureProfile(
                to_printable(feature_names[j], _MAX_NAME_CHARACTERS),
                user_center[j],
                user_means[j],
                scores[j],
                user_rows[:, j].tolist(),
            )
            for j in np.argsort(-np.abs(scores), kind="stable")[:_FEATURES_PER_CLUSTER]
        ]
        label = to_printable(model.classes[cluster].item(), _MAX_NAME_CHARACTERS)
        row_names = _get_row_names(sample, rows)
        profiles.append(ClusterProfile(label, None if sizes is None else sizes[cluster], features, row_names))
    row_source = sample.describe_rows(len(sample.points))
    return ClusterProfiles(profiles, len(model.classes) - len(profiles), row_source, model.objective.is_spherical)


def _measure_features(sample: PlotSample, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and standard deviation of each feature over `rows`."""
    origin = sample.points[0].astype(np.float64)
    weights = sample.sampling_weights / (sample.sampling_weights[rows].sum() or 1)
    sums = np.zeros_like(origin)
    squares = np.zeros_like(origin)
    for batch in np.array_split(rows, 1 + len(rows) * len(origin) // _MAX_BATCH_VALUES):
        differences = sample.points[batch] - origin
        sums += weights[batch] @ differences
        squares += weights[batch] @ np.square(differences)
    return origin + sums, np.sqrt(np.maximum(squares - np.square(sums), 0))


def _find_nearest_rows(model: FittedModel, sample: PlotSample, cluster: int) -> np.ndarray:
    rows = np.flatnonzero(sample.final_clusters == cluster)
    distances = np.empty((len(rows), 1))
    if len(rows):
        positions = np.arange(len(rows), dtype=np.uint32)
        model.objective.distance_factory(model.centers[[cluster]]).write(sample.points[rows], distances, positions)
    return rows[np.lexsort((sample.row_numbers[rows], distances[:, 0]))[:_ROWS_PER_CLUSTER]]


def _get_row_names(sample: PlotSample, rows: np.ndarray) -> list[str]:
    row_numbers = sample.row_numbers[rows]
    if sample.ids is None or not len(rows):
        return [f"row {number}" for number in row_numbers]
    return [f"id {to_printable(value, _MAX_NAME_CHARACTERS)}" for value in sample.ids.take(row_numbers).to_pylist()]
