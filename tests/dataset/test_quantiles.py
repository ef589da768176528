"""Exact weighted quantiles within groups, against a sort."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import oracles

from lakm_scale.dataset import quantiles
from lakm_scale.dataset.input.preparation import open_input
from lakm_scale.dataset.sampling import draw_sample
from lakm_scale.execution.job import open_job
from lakm_scale.kernels.statistics.quickselect import compute_group_quantiles

N_ROWS = 40_000
N_GROUPS = 3
SCORE_DISTRIBUTIONS = {
    "continuous": lambda rng: rng.exponential(size=N_ROWS),
    "many ties": lambda rng: rng.integers(3, size=N_ROWS).astype(float),
    "constant": lambda rng: np.full(N_ROWS, 7.0),
    "wide range": lambda rng: 10 ** rng.uniform(-130, 130, N_ROWS),
}


def get_retained_fractions(scores, threshold, tie_fraction):
    return np.where(scores == threshold, tie_fraction, scores < threshold)


@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([2, 5, 1000]), st.booleans())
def test_quickselect_matches_a_sort(seed, group_size, n_distinct, is_weighted):
    rng = np.random.default_rng(seed)
    n_rows = N_GROUPS * group_size
    values = rng.integers(n_distinct, size=n_rows).astype(float)
    groups = np.arange(n_rows, dtype=np.int32) % N_GROUPS
    weights = rng.integers(1, 5, n_rows).astype(float) if is_weighted else np.ones(n_rows)
    targets = rng.uniform(0.01, 1, (4, 2)) * np.bincount(groups, weights)[:2]  # group 2 has no target
    result = compute_group_quantiles(groups, values, weights if is_weighted else None, targets)
    for index in np.ndindex(targets.shape):
        _, group = index
        group_values = values[groups == group]
        group_weights = weights[groups == group]
        expected = oracles.compute_retained_fractions(group_values, targets[index], group_weights)
        retained = get_retained_fractions(group_values, result.thresholds[index], result.tie_fractions[index])
        np.testing.assert_allclose(retained * group_weights, expected, atol=1e-12)
        np.testing.assert_allclose(result.sums[index], expected @ group_values, atol=1e-9)


def score_by_first_feature(block):
    return block.groups, block.points[:, 0].copy()


def check_thresholds(distribution, seed, fractions):
    """Compare `find_group_thresholds` with a sort, and return its number of passes."""
    rng = np.random.default_rng(seed)
    scores = SCORE_DISTRIBUTIONS[distribution](rng)
    groups = rng.integers(N_GROUPS, size=N_ROWS)
    with open_job() as context:
        opened_input = open_input(context, np.stack([scores, scores], axis=1), groups)
        dataset = opened_input.to_dataset(context, opened_input.labels, N_GROUPS)
        sample = draw_sample(context, dataset, 3000, 10, np.random.default_rng(0))
        totals = dataset.group_weights[:N_GROUPS]
        targets = np.ceil(np.array(fractions) * totals)
        with context.profile_phase("select") as phase:
            result = quantiles.find_group_thresholds(context, dataset, score_by_first_feature, targets, totals, sample)
    assert not sample.is_complete
    for group in range(N_GROUPS):
        group_scores = scores[groups == group]
        retained = get_retained_fractions(group_scores, result.thresholds[group], result.tie_fractions[group])
        expected = oracles.compute_retained_fractions(group_scores, targets[group])
        np.testing.assert_allclose(retained, expected, atol=1e-9)
    return phase.passes


@pytest.mark.parametrize("distribution", SCORE_DISTRIBUTIONS)
def test_thresholds_are_exact_after_one_pass(distribution, small_partitions):
    assert check_thresholds(distribution, 0, [0.01, 0.8, 1]) == 1


@pytest.mark.parametrize("distribution", SCORE_DISTRIBUTIONS)
@pytest.mark.parametrize("bracket", [(0, np.inf), (0, 0), (1e150, 1e151)], ids=["too wide", "too low", "too high"])
def test_thresholds_with_bad_bracket_take_at_most_four_passes(distribution, bracket, small_partitions, monkeypatch):
    monkeypatch.setattr(quantiles, "_estimate_brackets", lambda *_: np.array([bracket] * N_GROUPS, float))
    monkeypatch.setattr(quantiles, "_MAX_COLLECTED_ROWS", 200)
    assert check_thresholds(distribution, 1, [0.3, 0.8, 1]) <= 4
