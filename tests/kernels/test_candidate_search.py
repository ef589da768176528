"""The grouped candidate kernel and the neighbor lists, against a float64 oracle."""

import pickle

import numpy as np
import pytest

from lakm_scale.kernels.assignment.candidates.groups import CandidateGroups, allocate_nearest, group_by_list
from lakm_scale.kernels.assignment.candidates.neighbors import find_center_neighbors
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.kernels.jit.instruction_set import ISA


def compute_costs(points, centers, is_manhattan=False):
    costs = [np.abs(point - centers.astype(np.float64)) for point in points.astype(np.float64)]
    return np.array([(cost if is_manhattan else cost**2).sum(axis=1) for cost in costs])


def assert_nearest_equal(nearest, costs):
    """Infinite costs mark the centers that are not candidates."""
    order = np.argsort(costs, axis=1, kind="stable")[:, : nearest.labels.shape[1]]
    expected = np.take_along_axis(costs, order, axis=1)
    np.testing.assert_array_equal(nearest.labels, np.where(np.isfinite(expected), order, -1))
    np.testing.assert_allclose(nearest.distances, expected, rtol=1e-12)


def make_case(dtype, n_rows, n_features, n_centers):
    rng = np.random.default_rng(n_features)
    low = -100 * (np.dtype(dtype).kind != "u")
    points = rng.uniform(low, low + 200, (n_rows, n_features)).astype(dtype)
    centers = rng.uniform(low, low + 200, (n_centers, n_features))
    centers[-1] = centers[0]
    return points, centers


def assert_groups_match_oracle(points, centers, n_best, is_manhattan=False):
    """Overlapping groups of every size, whose lists have repeats and negative entries."""
    rng = np.random.default_rng(0)
    list_offsets = np.cumsum([0, 0, 1, 7, 8, 9, 33, 2 * len(centers), 5])
    candidates = rng.integers(-1, len(centers), list_offsets[-1])
    rows = rng.integers(0, len(points), 2 * len(points))
    list_indices = rng.integers(-1, len(list_offsets) - 1, len(rows))
    is_candidate = np.zeros((len(points), len(centers) + 1), bool)
    for row, index in zip(rows[list_indices >= 0], list_indices[list_indices >= 0], strict=True):
        is_candidate[row, candidates[list_offsets[index] : list_offsets[index + 1]]] = True
    groups = group_by_list(list_indices, candidates, list_offsets, rows)
    nearest = CandidateSearcher(centers, points.dtype, is_manhattan).find_nearest(points, groups, n_best)
    assert_nearest_equal(nearest, np.where(is_candidate[:, :-1], compute_costs(points, centers, is_manhattan), np.inf))


@pytest.mark.parametrize(
    ("dtype", "center_dtype"),
    [
        ("float64", "float64"),
        *(
            pytest.param(*dtypes, marks=pytest.mark.slow)
            for dtypes in [("uint8", "float64"), ("int8", "float32"), ("float16", "float64"), ("float32", "float32")]
        ),
    ],
)
def test_groups_match_oracle(dtype, center_dtype):
    for n_rows, n_features, n_centers in (1, 8, 2), (90, 37, 700), (40, 130, 45), (60, 3, 50):
        points, centers = make_case(dtype, n_rows, n_features, n_centers)
        for n_best in 1, 2, min(n_centers, 20):
            assert_groups_match_oracle(points, centers.astype(center_dtype), n_best)


@pytest.mark.slow
def test_manhattan_groups_match_oracle():
    assert_groups_match_oracle(*make_case("uint8", 50, 19, 80), 3, is_manhattan=True)


@pytest.mark.parametrize(
    ("case", "stays_in_int8"),
    [
        ("offset", True),
        ("outlier_center", True),
        ("outlier_rows", False),
        ("unequal_scales", False),
        ("huge", False),
        ("tiny", False),
    ],
)
def test_hard_data_is_exact_and_falls_back_only_when_needed(case, stays_in_int8):
    points, centers = make_case("float64", 64, 24, 300)
    if case == "offset":
        points += 1e9
        centers += 1e9
    elif case == "outlier_center":
        centers[5] *= 1e6
    elif case == "outlier_rows":
        points[:16] *= 1e30
        centers[:, 0] = np.arange(300) // 2
    elif case == "unequal_scales":
        points[:, 0] = np.arange(64) % 2 * 1e7
        centers[:, 0] = np.arange(300) % 2 * 1e7
    else:
        points *= 1e25 if case == "huge" else 1e-25
        centers *= 1e25 if case == "huge" else 1e-25
    groups = group_by_list(np.zeros(64, int), np.arange(300), np.array([0, 300]))
    nearest = allocate_nearest(64, 2)
    n_float64_tiles = CandidateSearcher(centers, points.dtype).update_nearest(points, groups, nearest)
    assert_nearest_equal(nearest, compute_costs(points, centers))
    assert (n_float64_tiles == 0) == (stays_in_int8 and ISA.int8_dot_instruction is not None)


def test_result_bits_do_not_depend_on_grouping_seeds_or_pickling():
    points, centers = make_case("float64", 70, 40, 1500)
    searcher = CandidateSearcher(centers, points.dtype)
    expected = searcher.search_all(points, 3)
    assert_nearest_equal(expected, compute_costs(points, centers))
    single_rows = CandidateGroups(
        np.arange(70)[::-1], np.arange(71), np.arange(1500)[::-1], np.zeros(70, int), np.full(70, 1500)
    )
    seeds = np.random.default_rng(0).integers(-5, 2000, 70)
    for result in (
        pickle.loads(pickle.dumps(searcher)).find_nearest(points, single_rows, 3),
        searcher.search_all(points, 3, seeds),
    ):
        np.testing.assert_array_equal(result.labels, expected.labels)
        np.testing.assert_array_equal(result.distances, expected.distances)


def test_rows_of_another_dtype_are_refused():
    points, centers = make_case("float32", 3, 9, 4)
    with pytest.raises(ValueError, match="9 float64 features, got 9 float32"):
        CandidateSearcher(centers, np.float64).search_all(points)


def test_neighbors_of_few_centers_are_exact():
    centers = make_case("float64", 1, 16, 120)[1]
    assert_nearest_equal(find_center_neighbors(centers, 500), compute_costs(centers, centers))


def test_neighbors_of_many_centers_come_from_cells():
    centers = make_case("float64", 1, 10, 3000)[1]
    neighbors = find_center_neighbors(centers, 8)
    exact = CandidateSearcher(centers, centers.dtype).search_all(centers, 8)
    recall = (neighbors.labels[:, :, None] == exact.labels[:, None]).any(axis=1).mean()
    assert 0.9 < recall < 1
    np.testing.assert_array_equal(neighbors.labels[:, 0], exact.labels[:, 0])
