"""Sums by range of groups, and the cost without sums."""

import numpy as np
import pytest
from support import fits, oracles

from lakm_scale import convert
from lakm_scale.kernels.accumulators import sums
from lakm_scale.kernels.accumulators.costs import CostAccumulator, select_cost_accumulator

N_FEATURES = 6


@pytest.mark.parametrize(("dtype", "is_weighted"), [("float32", True), ("uint8", False)])
def test_ranges_give_the_same_bits_as_one_table(dtype, is_weighted, client, tmp_path, small_partitions, monkeypatch):
    points, predicted, _ = oracles.make_blobs(8000, N_FEATURES, 10, dtype)
    weights = 0.1 + np.arange(8000) % 3 if is_weighted else None
    store = convert(points, tmp_path / "store", labels=predicted)
    expected = fits.make_model("mean", compute_labels=False).fit(store, None, weights)
    assert expected.report_["passes"] == 1 + is_weighted
    monkeypatch.setattr(sums, "MAX_TABLE_BYTES", 3 * N_FEATURES * 8)
    for options in ({"n_jobs": 1}, {"n_jobs": 3}, {"client": client}):
        model = fits.make_model("mean", compute_labels=False, **options)
        assert model.plan(store, None, weights)["passes"] == 3 + is_weighted
        assert model.fit(store, None, weights).report_["passes"] == 3 + is_weighted
        np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    is_first = predicted == 0
    oracle = np.average(points[is_first].astype(float), 0, None if weights is None else weights[is_first])
    np.testing.assert_allclose(expected.cluster_centers_[0], oracle)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_cost_accumulator_matches_numpy(is_scaled):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50, N_FEATURES)).astype(np.float16)
    centers = rng.normal(size=(4, N_FEATURES))
    labels = rng.integers(4, size=50, dtype=np.int32)
    weights = rng.integers(3, size=50).astype(float) if is_scaled else None
    scales = rng.random(50) if is_scaled else np.ones(50)
    accumulator = CostAccumulator(centers)
    distances = (
        accumulator.add_scaled(points, labels, weights, scales) if is_scaled else accumulator.add(points, labels, None)
    )
    expected = np.square(points * scales[:, None] - centers[labels]).sum(axis=1)
    np.testing.assert_allclose(distances, expected)
    totals = accumulator.get_totals().merge(accumulator.get_totals())
    assert totals.sums.shape == (4, 0)
    assert totals.cost == pytest.approx(2 * (expected @ weights if is_scaled else expected.sum()))
    np.testing.assert_array_equal(totals.total_weights, 2 * np.bincount(labels, weights, 4))


def test_sums_are_omitted_only_above_the_table_limit():
    assert select_cost_accumulator(2**15, 128) is sums.SumAccumulator
    assert select_cost_accumulator(2**15 + 1, 128) is CostAccumulator
