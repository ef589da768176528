"""Every accumulator, through the common interface, against NumPy."""

from functools import partial

import numpy as np
import pytest

from lakm_scale.kernels.accumulators.median_step import MedianStepAccumulator
from lakm_scale.kernels.accumulators.sums import SumAccumulator
from lakm_scale.kernels.accumulators.weiszfeld import WeiszfeldAccumulator
from lakm_scale.kernels.distances.metrics import MANHATTAN


@pytest.mark.parametrize(
    ("make_accumulator", "norm_order", "power"),
    [(SumAccumulator, 2, 2), (WeiszfeldAccumulator, 2, 1), (partial(MedianStepAccumulator, MANHATTAN, None), 1, 1)],
)
def test_plain_and_scaled_rows_merge_to_the_weighted_cost(make_accumulator, norm_order, power):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50, 7))
    centers = rng.normal(size=(3, 7))
    labels = rng.integers(3, size=50, dtype=np.int32)
    weights = rng.uniform(0.5, 2, 50)
    scales = rng.uniform(0.5, 2, 50)
    expected = np.linalg.norm(points - centers[labels], norm_order, axis=1) ** power
    plain = make_accumulator(centers)
    scaled = make_accumulator(centers)
    np.testing.assert_allclose(plain.add(points, labels, weights), expected)
    np.testing.assert_allclose(scaled.add_scaled(points / scales[:, None], labels, weights, scales), expected)
    totals = plain.get_totals().merge(scaled.get_totals())
    np.testing.assert_allclose(totals.cost, 2 * weights @ expected)
    np.testing.assert_allclose(totals.total_weights, 2 * np.bincount(labels, weights))
