"""Stratified samples of arrays and stores."""

from typing import Any, NamedTuple

import numpy as np
import pytest

from lakm_scale import convert
from lakm_scale.dataset.input.preparation import open_input
from lakm_scale.dataset.sampling import draw_sample
from lakm_scale.execution.job import open_job

N_ROWS = 300_000


class LabeledData(NamedTuple):
    points: np.ndarray
    labels: np.ndarray
    store: Any


def sample_input(X, y=None, weights=None, seed=0, n_rows=2000):
    """Return the sample, and the profile of the phase that drew it."""
    with open_job() as context:
        opened_input = open_input(context, X, y, weights)
        dataset = opened_input.to_dataset(context, opened_input.labels, len(opened_input.labels))
        return draw_sample(context, dataset, n_rows, 50, np.random.default_rng(seed)), context.profiler.phases[-1]


@pytest.fixture(scope="module")
def imbalanced_data(tmp_path_factory):
    rng = np.random.default_rng(0)
    points = rng.integers(256, size=(N_ROWS, 64), dtype=np.uint8)
    labels = rng.choice(3, N_ROWS, p=[0.9, 0.0999, 1e-4])
    return LabeledData(points, labels, convert(points, tmp_path_factory.mktemp("imbalanced") / "store", labels=labels))


@pytest.mark.parametrize("seed", [0, 1, 2, 82])  # the window of seed 82 wraps around the end of the hash range
def test_store_sample_equals_array_sample_and_reads_only_its_rows(imbalanced_data, seed):
    expected, _ = sample_input(imbalanced_data.points, imbalanced_data.labels, seed=seed, n_rows=9000)
    sample, phase = sample_input(imbalanced_data.store, seed=seed, n_rows=9000)
    np.testing.assert_array_equal(sample.row_numbers, expected.row_numbers)
    np.testing.assert_array_equal(sample.points, imbalanced_data.points[sample.row_numbers])
    np.testing.assert_array_equal(sample.groups, imbalanced_data.labels[sample.row_numbers])
    assert phase.passes == 0
    assert phase.bytes_read < 1.1 * sample.points.nbytes


def test_sample_prefix_estimates_every_group_size(imbalanced_data):
    sample, _ = sample_input(imbalanced_data.store, n_rows=20_000)
    for prefix in (sample, sample.take_prefix(8000)):
        estimated_sizes = np.bincount(prefix.groups, prefix.sampling_weights)
        np.testing.assert_allclose(estimated_sizes, np.bincount(imbalanced_data.labels), rtol=0.35)


def test_sample_includes_high_weight_rows_and_no_zero_weight_rows(imbalanced_data):
    weights = (np.arange(N_ROWS) % 2).astype(float)
    weights[[10, 200_000]] = 1e4
    sample, _ = sample_input(imbalanced_data.store, weights=weights)
    assert weights[sample.row_numbers].min() == 1
    assert sample.sampling_weights[np.isin(sample.row_numbers, [10, 200_000])].tolist() == [1e4, 1e4]
