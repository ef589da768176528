"""Strategy selection, and what an index sends to another process."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import oracles

from lakm_scale.kernels.assignment import index_selection
from lakm_scale.kernels.assignment.candidates.scan_index import ScanIndex, is_scan_faster
from lakm_scale.kernels.assignment.cost_model import KernelCostModel
from lakm_scale.kernels.assignment.dense_index import DenseIndex
from lakm_scale.kernels.assignment.grid_index import GridIndex
from lakm_scale.kernels.assignment.index_selection import make_index
from lakm_scale.kernels.assignment.int8_index import Int8Index
from lakm_scale.kernels.assignment.pruned_index import PrunedIndex
from lakm_scale.kernels.assignment.small_k_index import SmallKIndex
from lakm_scale.kernels.distances.row_distances import compute_reproducible_distances
from lakm_scale.kernels.jit.instruction_set import ISA

INT8_OR_DENSE = Int8Index if ISA.int8_dot_instruction else DenseIndex


def make_case(n_centers, n_features):
    """Return rows and centers in a subspace of at most 5 dimensions."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200 + n_centers, 5)) @ rng.normal(size=(5, n_features))
    return rows[:200].astype(np.float32), rows[200:]


def assert_exact_labels(index, points):
    expected = oracles.compute_squared_distances(points, index.centers).argmin(axis=1)
    np.testing.assert_array_equal(index.search(points).labels, expected)


@pytest.mark.parametrize(
    ("n_centers", "n_features", "n_rows", "batch_rows", "expected"),
    [
        (6, 120, 100, None, SmallKIndex),
        (6, 119, 100, None, DenseIndex),
        (7, 140, 100, None, DenseIndex),
        (160, 4, 2**14, None, GridIndex),
        (159, 4, 2**14, None, DenseIndex),
        (160, 5, 2**14, None, DenseIndex),
        (160, 4, 2**14 - 1, None, DenseIndex),
        (256, 4, 2**20, 2**16, GridIndex),
        (256, 4, 2**20, 2**16 - 1, DenseIndex),
        (32, 128, 2**16, None, INT8_OR_DENSE),
        (32, 128, 2**16 - 1, None, DenseIndex),
        (32, 128, 2**16, 2**13, INT8_OR_DENSE),
        (32, 128, 2**16, 2**13 - 1, DenseIndex),
        (96, 128, 2**24, None, PrunedIndex),
        (95, 128, 2**24, None, INT8_OR_DENSE),
        (96, 128, 2**15, None, INT8_OR_DENSE),
    ],
)
def test_strategy_selection_changes_at_each_threshold(n_centers, n_features, n_rows, batch_rows, expected):
    points, centers = make_case(n_centers, n_features)
    index = make_index(centers, points.dtype, n_rows, lambda: points, batch_rows=batch_rows)
    unbuilt_pickle = pickle.dumps(index)
    for variant in (index, index.with_centers(centers[::-1] + 0.1), pickle.loads(unbuilt_pickle)):
        assert type(variant.packed) is expected
        assert_exact_labels(variant, points)
    assert pickle.dumps(index) == unbuilt_pickle
    assert len(unbuilt_pickle) < centers.nbytes + points.nbytes + 2000
    with pytest.raises(TypeError, match="packed for this process's CPU"):
        pickle.dumps(index.packed)


def test_sample_is_not_read_unless_a_strategy_can_use_it():
    points, centers = make_case(20, 128)
    assert_exact_labels(make_index(centers, points.dtype, 10**9, lambda: pytest.fail("read the sample")), points)


def test_updated_centers_outside_the_float32_range_use_the_dense_index():
    points, centers = make_case(3, 100)
    index = make_index(centers, points.dtype, 100).with_centers(centers * 1e15)
    assert type(index.packed) is DenseIndex
    assert type(index.with_centers(centers).packed) is SmallKIndex


def test_registered_strategy_is_built_once_by_concurrent_searches(monkeypatch):
    builds = []

    class CountingIndex(DenseIndex):
        def __init__(self, centers, tile_layout):
            builds.append(self)
            super().__init__(centers, tile_layout)

    monkeypatch.setattr(index_selection, "STRATEGIES", (CountingIndex, *index_selection.STRATEGIES))
    points, centers = make_case(500, 40)
    index = pickle.loads(pickle.dumps(make_index(centers, points.dtype)))
    assert builds == []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(index.search, [points] * 16))
    assert builds == [index.packed]


@pytest.mark.parametrize("dtype", oracles.DTYPES)
def test_reproducible_distances_are_summed_in_a_fixed_order(dtype):
    rng = np.random.default_rng(0)
    labels = np.arange(40, dtype=np.int32) % 5
    for n_features in (1, 15, 16, 17, 70):
        points = (rng.uniform(-128, 127, (40, n_features)) + 128 * (dtype == "uint8")).astype(dtype)
        centers = rng.normal(0, 50, (5, n_features))
        squares = ((points - centers[labels]) ** 2).T
        tail_start = n_features - n_features % 16
        partial_sums = sum(squares[:tail_start].reshape(-1, 16, 40), np.zeros((16, 40)))
        while len(partial_sums) > 1:
            partial_sums = np.add(*np.split(partial_sums, 2))
        expected = sum(squares[tail_start:], partial_sums[0])
        np.testing.assert_array_equal(compute_reproducible_distances(points, centers, labels), expected)


@pytest.mark.parametrize(
    ("n_clusters", "n_rows", "uses_scan"), [(511, 2**20, False), (512, 0, False), (512, 2**20, True)]
)
def test_nearest_centers_and_distances_equal_the_oracle(n_clusters, n_rows, uses_scan):
    points, centers = make_case(n_clusters, 32)
    points = points.astype(np.float64)
    distances = oracles.compute_squared_distances(points, centers)
    index = make_index(centers, points.dtype, n_rows)
    assert is_scan_faster(index.spec, 2) == (uses_scan and ISA.int8_dot_instruction is not None)
    for n_centers in 1, 2, 5:
        expected = distances.argsort(axis=1)[:, :n_centers]
        nearest = index.find_nearest(points, n_centers, seeds=np.arange(200) - 3)
        np.testing.assert_array_equal(nearest.labels, expected)
        np.testing.assert_allclose(nearest.distances, np.take_along_axis(distances, expected, axis=1), rtol=1e-13)
        np.testing.assert_array_equal(index.search(points, n_centers).runner_up_labels, expected[:, 1:])


def test_many_center_values_are_scanned_in_chunks(monkeypatch):
    monkeypatch.setattr(index_selection, "COST_MODEL", KernelCostModel(scan_min_center_values=1500 * 32))
    for n_clusters, expected in (1499, DenseIndex), (1500, ScanIndex if ISA.int8_dot_instruction else DenseIndex):
        points, centers = make_case(n_clusters, 32)
        index = make_index(centers, np.float64)
        assert type(index.packed) is expected
        assert_exact_labels(index, points.astype(np.float64))
