"""The proven ratios hold where the plain mean exceeds them, and the paper's grids never beat the exact searches."""

import numpy as np
import pytest
from support import column_oracles, oracles

from lakm_scale import LearningAugmentedKMeans, LearningAugmentedKMedian, evaluate
from lakm_scale.kernels.statistics.columns import RaggedColumns
from lakm_scale.kernels.statistics.sorting import sort_columns
from lakm_scale.kernels.statistics.window_scans import find_min_cost_means, find_min_cost_medians

EPS = 0.03  # small enough that every alpha below is in Fast-Estimation's range
# The approximation ratio of each method, as a function of alpha.
RATIOS = {
    "ergun": lambda a: 1 + 20 * a,
    "det": lambda a: 1 + a / (1 - a) + 4 * a / ((1 - 2 * a) * (1 - a)),
    "fast-sampling": lambda a: 1 + a / (1 - a) + (4 + EPS) * a / ((1 - 2 * a) * (1 - a)),
    "fast-estimation": lambda a: 1 + a / (1 - a) + (12 * a - 18 * a**2) / ((1 - 3 * a - EPS) * (1 - 2 * a - EPS)),
    "fast-filtering-guaranteed": lambda a: 1 + a**0.5 * (45 * a**0.5 + 51 - 60 * a) / ((1 - a) * (1 - (3 + EPS) * a)),
}


def make_biased_predictions(alpha, separation, seed):
    """Return points, predictions and true labels of four clusters on a diagonal.

    The lowest rows of each cluster are predicted as the previous one, so its false positives all lie on one side.
    """
    truth = np.repeat(np.arange(4), 1000)
    points = separation * truth[:, None] + np.random.default_rng(seed).normal(size=(4000, 3))
    predicted = truth.copy()
    for label in range(4):
        lowest_rows = 1000 * label + np.argsort(points[truth == label].sum(axis=1))[: round(1000 * alpha)]
        predicted[lowest_rows] = (label - 1) % 4
    assert evaluate(predicted, truth)["alpha"] == pytest.approx(alpha)
    return points, predicted, truth


@pytest.mark.parametrize("separation", [6, 1000])
@pytest.mark.parametrize(
    ("method", "alpha"),
    [(method, alpha) for method in RATIOS for alpha in (0.02, 0.1, 0.25) if method != "ergun" or alpha < 1 / 7],
)
def test_kmeans_cost_is_within_proven_ratio(method, alpha, separation):
    for seed in range(3):
        points, predicted, truth = make_biased_predictions(alpha, separation, seed)
        optimal_cost = oracles.compute_cost(points, [points[truth == label].mean(axis=0) for label in range(4)])
        max_cost = RATIOS[method](alpha) * optimal_cost
        model = LearningAugmentedKMeans(method=method, alpha=alpha, eps=EPS, random_state=seed).fit(points, predicted)
        assert model.inertia_ <= max_cost
        if separation > 100:
            assert LearningAugmentedKMeans(method="mean").fit(points, predicted).inertia_ > max_cost


@pytest.mark.parametrize("alpha", [0.05, 0.25, 0.45])
def test_manhattan_kmedian_cost_is_within_proven_ratio(alpha):
    points, predicted, _ = make_biased_predictions(alpha, 1000, 0)
    ratio = 1 + alpha * (6 - 4 * alpha) / ((1 - alpha) * (1 - 2 * alpha))  # Lemma 17, as eps goes to 0
    optimal_cost = sum(abs(rows - np.median(rows, axis=0)).sum() for rows in np.split(points, 4))
    model = LearningAugmentedKMedian(method="fast-sampling", metric="manhattan", alpha=alpha).fit(points, predicted)
    means = np.array([points[predicted == label].mean(axis=0) for label in range(4)])
    assert model.inertia_ <= ratio * optimal_cost < abs(points[:, None] - means).sum(axis=2).min(axis=1).sum()


@pytest.mark.parametrize("power", [2, 1], ids=["Algorithm 2", "Algorithm 5"])
@pytest.mark.parametrize("feature", range(6))
def test_exact_search_scores_no_worse_than_paper_grid(feature, power):
    n_rows = 80
    alpha = 0.2
    eps = 0.3
    points, _ = column_oracles.make_edge_case_data("float64", [n_rows])
    values = points[:, feature]
    if power == 2:
        window_rows = oracles.count_retained_rows((1 + 3 * eps / 126) * alpha, n_rows)
        spacing = np.sqrt(eps / 126 / 32)
        find_pivots = find_min_cost_means
    else:
        window_rows = oracles.count_retained_rows(alpha, n_rows)
        spacing = alpha * eps / (8 * (1 - alpha))
        find_pivots = find_min_cost_medians
    radii = (2.0 ** np.arange(1, 41) / ((1 - alpha) * n_rows)) ** (1 / power)
    grid = values[:4, None, None] + spacing * np.arange(-int(1 / spacing), int(1 / spacing) + 1)[:, None] * radii

    def compute_best_score(pivots):
        return np.sort(abs(values - pivots.reshape(-1, 1)) ** power, axis=1)[:, :window_rows].sum(axis=1).min()

    columns = sort_columns(RaggedColumns(values.copy(), np.empty(0), np.array([0, n_rows])))
    exact_score = compute_best_score(find_pivots(columns, np.array([[window_rows]], float)))
    assert exact_score <= compute_best_score(grid) * (1 + 1e-12) <= 1.01 * exact_score
