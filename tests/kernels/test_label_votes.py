"""The kernels of label correction against NumPy oracles."""

import numpy as np
import pytest
from scipy.special import softmax

from lakm_scale.kernels.label_correction.likelihood import compute_softmax, sum_likelihood_terms
from lakm_scale.kernels.label_correction.linear import multiply_rows, score_class_means
from lakm_scale.kernels.label_correction.votes import add_labels, allocate_histograms, collect_votes, merge_histograms


def test_product_of_a_row_does_not_depend_on_its_block():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(11, 70)).astype(np.float32)
    basis = rng.normal(size=(5, 70)).astype(np.float32)
    products = multiply_rows(rows, basis)
    np.testing.assert_allclose(products, rows @ basis.T, atol=1e-4)
    np.testing.assert_array_equal(products[1:6], multiply_rows(rows[1:6], basis))


def test_class_mean_leaves_out_the_row():
    rows = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
    given = np.arange(12, dtype=np.int32) % 3
    means = np.stack([rows[given == index].mean(axis=0) for index in range(3)])
    scores = score_class_means(rows, given, np.tile(np.arange(3, dtype=np.int32), (12, 1)), means, np.full(3, 4.0))
    for row in range(12):
        other_means = [rows[(given == index) & (np.arange(12) != row)].mean(axis=0) for index in range(3)]
        expected = -0.5 * ((rows[row] - other_means) ** 2).sum(axis=1)
        np.testing.assert_allclose(scores[row], expected - expected.max(), atol=1e-5)


@pytest.mark.parametrize("n_candidates", [7, 3])
def test_votes_leave_out_the_row(n_candidates):
    rng = np.random.default_rng(0)
    cells = rng.random((40, 9)).argsort(axis=1)[:, :4].astype(np.int32)
    label_weights = rng.random((40, 4), np.float32)
    kernel_weights = rng.random((40, 4, 2), np.float32)
    given = rng.integers(7, size=40, dtype=np.int32)
    halves = [allocate_histograms(9, 7), allocate_histograms(9, 7)]
    for histograms, rows in zip(halves, (slice(25), slice(25, None)), strict=True):
        add_labels(histograms, cells[rows], label_weights[rows], given[rows])
    required = np.column_stack([given, given])
    appended = rng.integers(7, size=(40, 2), dtype=np.int32)
    votes = collect_votes(
        merge_histograms(*halves), cells, kernel_weights, label_weights, required, appended, 7, n_candidates
    )
    for row in range(40):
        others = np.arange(40) != row
        table = np.zeros((9, 7))
        np.add.at(table, (cells[others], given[others, None]), label_weights[others])
        expected = table[cells[row]].T @ kernel_weights[row]
        np.testing.assert_allclose(votes.weights[row], expected[votes.candidates[row]], atol=1e-4)
        ranked = [label for label in np.argsort(-expected.sum(axis=1)) if label != given[row]]
        assert set(votes.candidates[row, :-2]) == {given[row], *ranked[: n_candidates - 1]}


def test_full_histogram_keeps_its_frequent_class():
    labels = np.r_[np.arange(1, 61), np.zeros(40)].astype(np.int32)
    histograms = allocate_histograms(1, 4)
    add_labels(histograms, np.zeros((100, 1), np.int32), np.ones((100, 1), np.float32), labels)
    assert histograms.classes[0, histograms.weights.argmax()] == 0
    assert 39 <= histograms.weights.max() <= 40


def test_likelihood_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    predictors = rng.normal(size=(30, 4, 3)).astype(np.float32)
    offsets = rng.normal(size=(30, 4)).astype(np.float32)
    offsets[::2, -1] = -np.inf
    likelihoods = rng.random((30, 4))
    weights = rng.normal(size=3)

    def compute_log_likelihood(weights):
        return np.log((softmax(predictors @ weights + offsets, axis=1) * likelihoods).sum(axis=1)).sum()

    np.testing.assert_allclose(
        compute_softmax(predictors, offsets, weights), softmax(predictors @ weights + offsets, 1)
    )
    terms = sum_likelihood_terms(predictors, offsets, weights, likelihoods)
    assert terms.log_likelihood == pytest.approx(compute_log_likelihood(weights))
    differences = [(compute_log_likelihood(weights + step) - terms.log_likelihood) / 1e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(terms.gradient, differences, atol=1e-3)
