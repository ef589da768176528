"""Brute-force definitions of the per-dimension methods on one column. `weights` is None for unweighted rows."""

import numpy as np

from support.oracles import cast_points, count_retained_rows

_WEIGHT_RTOL = 1e-11  # cumulative weights that differ by less are equal


def compute_retained_weight(trimmed_fraction, values, weights):
    if weights is None:
        return count_retained_rows(trimmed_fraction, len(values))
    return (1 - trimmed_fraction) * weights.sum()


def sort_weighted(values, weights, key=None):
    """Return the values and their weights, sorted by `key` and then by value."""
    order = np.lexsort((values, values if key is None else key))
    return values[order], np.ones(len(values)) if weights is None else weights[order]


def compute_window_weights(weights, starts, window_weight):
    """Return the (n_starts, n_rows) part of each weight in [start, start + window_weight] of the cumulative weight."""
    ends = np.cumsum(weights)
    starts = np.reshape(starts, (-1, 1))
    overlaps = np.minimum(ends, starts + window_weight) - np.maximum(ends - weights, starts)
    return np.where(overlaps > _WEIGHT_RTOL * window_weight, overlaps, 0)


def compute_moments(values, window_weights):
    """Return the mean and the variance of each window, computed around one of its values for precision."""
    origins = values[(window_weights > 0).argmax(axis=1)][:, None]
    offsets = values - origins
    mean_offsets = np.average(offsets, axis=1, weights=window_weights, keepdims=True)
    return (origins + mean_offsets)[:, 0], np.average((offsets - mean_offsets) ** 2, axis=1, weights=window_weights)


def find_first_minimum(costs):
    return np.flatnonzero(costs <= costs.min() * (1 + 1e-13))[0]


def list_windows(values, weights, window_weight):
    """Return the sorted values, and the weights of every window that starts or ends at the boundary of a row."""
    values, weights = sort_weighted(values, weights)
    boundaries = np.append(0, np.cumsum(weights))
    starts = np.append(boundaries, boundaries - window_weight).clip(0, max(boundaries[-1] - window_weight, 0))
    return values, compute_window_weights(weights, np.unique(starts), window_weight)


def estimate_det(values, weights, window_weight):
    means, variances = compute_moments(*list_windows(values, weights, window_weight))
    return means[find_first_minimum(variances)]


def estimate_median(values, weights, window_weight):
    values, window_weights = list_windows(values, weights, window_weight)
    cumulative_weights = np.cumsum(window_weights, axis=1)
    lower = values[(cumulative_weights > window_weight / 2 * (1 - _WEIGHT_RTOL)).argmax(axis=1)]
    upper = values[(cumulative_weights > window_weight / 2 * (1 + _WEIGHT_RTOL)).argmax(axis=1)]
    medians = (lower + upper) / 2
    return medians[find_first_minimum((window_weights * abs(values - medians[:, None])).sum(axis=1))]


def compute_nearest_window(values, weights, pivot, window_weight):
    """Return the mean and the variance of the `window_weight` nearest to `pivot`."""
    values, weights = sort_weighted(values, weights, abs(values - np.clip(pivot, values.min(), values.max())))
    return np.ravel(compute_moments(values, compute_window_weights(weights, 0, window_weight)))


def estimate_fast_sampling(values, weights, window_weight, draws, eps=1):
    spacing = np.sqrt(eps / 48)
    steps = spacing * np.array([step for step in range(-300, 301) if abs(step) <= 1 / spacing])
    grids = []
    for draw in np.unique(draws):
        _, variance = compute_nearest_window(values, weights, draw, window_weight)
        grids.append(draw + steps * np.sqrt(2 * variance))
    moments = [compute_nearest_window(values, weights, pivot, window_weight) for pivot in np.unique(grids)]
    means, variances = np.transpose(moments)
    return means[find_first_minimum(variances)]


def estimate_fast_estimation(values, weights, alpha, sample, sample_weights, eps=0.3):
    sample_window_weight = compute_retained_weight((1 + 3 * eps / 126) * alpha, sample, sample_weights)
    pivot = estimate_det(sample, sample_weights, sample_window_weight)
    window_weight = compute_retained_weight((2 + eps) * alpha, values, weights)
    mean, _ = compute_nearest_window(values, weights, pivot, window_weight)
    return mean


def estimate_ergun(values, weights, alpha, is_second_half, n_rows):
    """`n_rows` also counts the rows of zero weight, which `values` lacks."""
    row_weights = np.ones(len(values)) if weights is None else weights
    if n_rows <= 10:
        return np.average(values, weights=row_weights)
    first_values, first_weights = sort_weighted(values[~is_second_half], row_weights[~is_second_half])
    retained_weight = compute_retained_weight(5 * alpha, first_values, None if weights is None else first_weights)
    cumulative_weights = np.cumsum(first_weights)
    interval_weight = min(max(retained_weight, 2 * row_weights.sum() / n_rows), cumulative_weights[-1])
    end_weights = cumulative_weights - first_weights + interval_weight * (1 - _WEIGHT_RTOL)
    last_indices = np.searchsorted(cumulative_weights, end_weights)
    is_valid = last_indices < len(first_values)
    start = (first_values[last_indices[is_valid]] - first_values[is_valid]).argmin()
    is_selected = (first_values[start] <= values) & (values <= first_values[last_indices[start]])
    if (is_selected & is_second_half).any():
        is_selected &= is_second_half
    return np.average(values[is_selected], weights=row_weights[is_selected])


def make_edge_case_data(dtype, sizes, seed=0):
    """Return points and labels of clusters of `sizes` rows.

    The features are smooth, heavily tied, constant and bimodal. A dtype of 4 or more bytes gets two more: one with a
    large offset, and one with extreme outliers.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    n_rows = len(labels)
    noise = rng.normal(size=(6, n_rows))
    columns = [
        20 * noise[0] + 10 * labels,
        rng.integers(0, 4, n_rows) * (rng.random(n_rows) < 0.7),
        np.full(n_rows, 7),
        3 * noise[1] + 60 * (rng.random(n_rows) < 0.45),
    ]
    if np.dtype(dtype).itemsize > 2:
        columns += [1e6 + noise[2], np.where(rng.random(n_rows) < 0.1, 1e12 * np.sign(noise[3]), noise[4])]
    return cast_points(np.stack(columns, axis=1), dtype), labels
