"""The approximate index and its calibration. Run as a script, this file prints a digest of one search."""

import hashlib
import os
import pickle
import platform
import subprocess
import sys

import numpy as np
import pytest
from support import oracles

from lakm_scale.kernels.assignment.candidates.calibration import calibrate_index
from lakm_scale.kernels.assignment.candidates.cell_index import SEED_CELL_ONLY, CellIndex, ProbeLimits
from lakm_scale.kernels.assignment.candidates.cells import build_cells

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(1500, 9))
CENTERS = RNG.normal(size=(2000, 9))


def make_index(centers, limits):
    return CellIndex(centers, POINTS.dtype, build_cells(centers), limits)


def compute_digest():
    calibration = calibrate_index(CENTERS, POINTS, 0.9)
    nearest = calibration.index.find_nearest(POINTS)
    return hashlib.sha256(
        repr(calibration.index.limits).encode() + nearest.labels.data + nearest.distances.data
    ).hexdigest()


def test_search_equals_the_probe_rule_in_numpy():
    index = make_index(CENTERS, ProbeLimits(max_cells=6, max_key=40))
    cell_of_center = index.cells.get_cell_indices()
    expected = []
    for point in POINTS[:200]:
        distances = ((CENTERS - point) ** 2).sum(axis=1)
        cell_distances = ((index.cells.means - point) ** 2).sum(axis=1)
        cells = cell_distances.argsort()[:6]
        gaps = cell_distances[cells] - cell_distances.min()
        keys = gaps * np.bincount(cell_of_center)[cells].cumsum() / distances[cell_of_center == cells[0]].min()
        expected.append(np.where(np.isin(cell_of_center, cells[keys <= 40]), distances, np.inf).argmin())
    np.testing.assert_array_equal(index.search(POINTS[:200]).labels, expected)
    assert (expected != oracles.compute_squared_distances(POINTS[:200], CENTERS).argmin(axis=1)).any()


def test_seeds_never_make_an_uncalibrated_search_worse():
    index = make_index(CENTERS, ProbeLimits(2, 10))
    unseeded = index.find_nearest(POINTS)
    seeds = oracles.compute_squared_distances(POINTS, CENTERS).argsort(axis=1)[:, 1]
    seed_distances = ((POINTS - CENTERS[seeds]) ** 2).sum(axis=1)
    seeded = index.find_nearest(POINTS, 1, seeds)
    np.testing.assert_allclose(seeded.distances[:, 0], np.minimum(unseeded.distances[:, 0], seed_distances))


@pytest.mark.parametrize(("wrong_fraction", "expected"), [(0.05, "seed's cell"), (0.3, "nearest cells"), (1, "unused")])
def test_calibration_trusts_seeds_as_far_as_they_are_right(wrong_fraction, expected):
    order = oracles.compute_squared_distances(POINTS, CENTERS).argsort(axis=1)
    seeds = np.where(np.random.default_rng(0).random(len(POINTS)) < wrong_fraction, order[:, 1], order[:, 0])
    index = calibrate_index(CENTERS, POINTS, 0.9, seeds=seeds).index
    assert {None: "unused", SEED_CELL_ONLY: "seed's cell"}.get(index.seeded_limits, "nearest cells") == expected
    assert (index.search(POINTS, 1, seeds).labels == order[:, 0]).mean() >= 0.9


def test_rows_whose_cells_have_too_few_centers_are_searched_exactly():
    labels = make_index(CENTERS, ProbeLimits(1, 0)).find_nearest(POINTS[:20], 200).labels
    np.testing.assert_array_equal(labels, oracles.compute_squared_distances(POINTS[:20], CENTERS).argsort()[:, :200])


def test_duplicate_centers_and_rows_on_centers_get_the_lowest_index():
    centers = np.tile(CENTERS[:5], (400, 1))
    index = calibrate_index(centers, centers[:1500], 0.9).index
    np.testing.assert_array_equal(index.search(centers).labels, np.arange(2000) % 5)


def test_pickle_holds_no_quantized_centers():
    index = calibrate_index(CENTERS, POINTS, 0.9).index
    pickled = pickle.dumps(index)
    assert len(pickled) < 1.15 * CENTERS.nbytes
    np.testing.assert_array_equal(pickle.loads(pickled).search(POINTS).labels, index.search(POINTS).labels)


def test_calibration_declines_a_small_sample_and_centers_without_structure():
    assert calibrate_index(CENTERS, POINTS[:100], 0.97) is None
    rng = np.random.default_rng(0)
    assert calibrate_index(rng.normal(size=(2000, 100)), rng.normal(size=(1500, 100)), 0.97) is None


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="masks x86 features")
def test_a_cpu_without_byte_products_gives_the_same_bits():
    mask = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, __file__], env=os.environ | mask, text=True).strip()
        == compute_digest()
    )


if __name__ == "__main__":
    print(compute_digest())
