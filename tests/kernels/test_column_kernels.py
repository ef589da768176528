import numpy as np
import pytest
from support import column_oracles

from lakm_scale.kernels.statistics import sorting, window_scans
from lakm_scale.kernels.statistics.buckets import HIGH, LOW, START, get_bucket_table, partition_into_buckets
from lakm_scale.kernels.statistics.columns import RaggedColumns
from lakm_scale.kernels.statistics.nearest_windows import find_min_variance_windows, find_nearest_windows
from lakm_scale.kernels.statistics.quickselect import compute_group_quantiles

DISTRIBUTIONS = {
    "normal": lambda rng, n_values: rng.normal(size=n_values),
    "uniform": lambda rng, n_values: rng.permutation(n_values) * 1.0,
    "few values": lambda rng, n_values: rng.integers(5, size=n_values) * 1.0,
    "spike at zero": lambda rng, n_values: rng.exponential(size=n_values) * (rng.random(n_values) < 0.6),
    "many scales": lambda rng, n_values: np.exp(rng.normal(0, 8, n_values)),
    "mostly outliers": lambda rng, n_values: np.where(
        rng.random(n_values) < 0.6, 1e12 + 1e6 * rng.normal(size=n_values), rng.random(n_values)
    ),
}


def make_column(distribution, n_values, weighted, seed=0):
    rng = np.random.default_rng(seed)
    values = DISTRIBUTIONS[distribution](rng, n_values)
    weights = rng.choice([0.1, 1, 7.5], n_values) if weighted else None
    return (
        values,
        weights,
        RaggedColumns(values.copy(), weights.copy() if weighted else np.empty(0), np.array([0, n_values])),
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_nearest_windows_match_oracle(distribution, weighted):
    for n_values, resolution in [(1, 4), (2, 4), (13, 64), (900, 1), (900, 16), (900, 4096), (9000, 1)]:
        values, weights, columns = make_column(distribution, n_values, weighted)
        buckets = partition_into_buckets(columns, resolution)
        pivots = np.append(values[:8], [values.min() - 1, values.max() + 1, values[0] + 0.5])
        for fraction in (0, 0.1, 0.5, 0.7, 0.99):
            window_weight = np.array([column_oracles.compute_retained_weight(fraction, values, weights)], float)
            expected = np.transpose(
                [column_oracles.compute_nearest_window(values, weights, pivot, window_weight[0]) for pivot in pivots]
            )
            actual = find_nearest_windows(buckets, pivots[None], window_weight)
            np.testing.assert_allclose(actual.means[0], expected[0], rtol=1e-9, atol=1e-12)
            np.testing.assert_allclose(actual.variances[0], expected[1], rtol=1e-7, atol=1e-12)
            best = find_min_variance_windows(buckets, pivots[None], window_weight)
            assert best.variances[0] == pytest.approx(expected[1].min(), rel=1e-7, abs=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_scans_find_min_cost_window(distribution, weighted, monkeypatch):
    monkeypatch.setattr(sorting, "SORT_BLOCK_BYTES", 1024)
    for n_values in (1, 2, 13, 300 if weighted else 1400):
        values, weights, columns = make_column(distribution, n_values, weighted)
        window_weights = np.array(
            [
                [column_oracles.compute_retained_weight(fraction, values, weights)]
                for fraction in (0, 0.1, 0.45, 0.5, 0.7)
            ],
            float,
        )
        ordered = sorting.sort_columns(columns)
        assert (columns.values == np.sort(values)).all()
        for scan, reference in [
            (window_scans.find_min_cost_means, column_oracles.estimate_det),
            (window_scans.find_min_cost_medians, column_oracles.estimate_median),
        ]:
            expected = [reference(values, weights, window_weight) for window_weight in window_weights[:, 0]]
            np.testing.assert_allclose(scan(ordered, window_weights)[:, 0], expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_grid_sweep_finds_min_variance_window(distribution):
    values, _, columns = make_column(distribution, 500, weighted=False)
    buckets = partition_into_buckets(columns, 64)
    grid = np.concatenate([values[:200], values[:50], values[:100] + 0.3])[None]
    for window_weight in np.array([[1.0], [40], [250], [400], [500]]):
        min_variance = find_nearest_windows(buckets, grid, window_weight).variances.min()
        assert find_min_variance_windows(buckets, grid, window_weight).variances[0] == pytest.approx(
            min_variance, rel=1e-9, abs=1e-12
        )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_unordered_targets_match_single_target_quantiles(distribution):
    values, weights, _ = make_column(distribution, 700, weighted=True)
    groups = np.arange(700, dtype=np.int32) % 2
    fractions = [0, 0.1, 0.1, 0.11, 0.9, 0.3, 0.31, 0.2, 0.95, 1.5]
    targets = np.outer(fractions, np.bincount(groups, weights)) + 0.01
    expected = np.stack(
        [compute_group_quantiles(groups, values, weights, target_row) for target_row in targets], axis=1
    )
    np.testing.assert_allclose(compute_group_quantiles(groups, values, weights, targets), expected, rtol=1e-8)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_bucket_size_is_bounded_for_every_distribution(distribution):
    values, _, columns = make_column(distribution, 100_000, weighted=False)
    buckets = partition_into_buckets(columns, 256)
    table = get_bucket_table(buckets.tables, buckets.offsets, 0)[:, : buckets.counts[0] + 1]
    assert np.diff(table[START])[table[LOW, :-1] < table[HIGH, :-1]].max(initial=0) <= 100_000 // 256
    assert (table[HIGH, :-1] < table[LOW, 1:]).all()
    assert (np.sort(columns.values) == np.sort(values)).all()
