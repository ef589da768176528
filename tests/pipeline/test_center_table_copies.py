"""With many centers, the steps around a fit neither copy the table of centers nor take quadratic time."""

import tracemalloc

import numpy as np
import pytest
from support import fits

from lakm_scale import load_model
from lakm_scale.algorithms.common import label_matching
from lakm_scale.execution.checkpoint.serialization import CheckpointRecord, load_checkpoint_record
from lakm_scale.kernels.accumulators import sums

N_CLUSTERS = 2048
POINTS = np.random.default_rng(0).integers(256, size=(N_CLUSTERS, 1024), dtype=np.uint8)
TABLE_BYTES = 8 * POINTS.size


def count_peak_tables(function):
    """Return the peak memory that `function` allocates, in float64 tables of centers."""
    function()  # loads the kernels and modules
    tracemalloc.start()
    function()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / TABLE_BYTES


def test_label_means_saving_and_loading_hold_one_table(tmp_path, monkeypatch):
    monkeypatch.setattr(sums, "MAX_TABLE_BYTES", TABLE_BYTES // 16)
    model = fits.make_model("mean", compute_labels=False, n_jobs=1)
    assert 1 < count_peak_tables(lambda: model.fit(POINTS, np.arange(N_CLUSTERS))) < 1.5
    assert count_peak_tables(lambda: model.save(tmp_path / "model", overwrite=True)) < 0.2
    assert 1 < count_peak_tables(lambda: load_model(tmp_path / "model")) < 1.2
    np.testing.assert_array_equal(np.load(tmp_path / "model" / "centers.npy"), POINTS)


def test_checkpoint_is_written_without_a_copy(tmp_path):
    table = POINTS.astype(np.float64)
    assert count_peak_tables(lambda: CheckpointRecord([table]).save(tmp_path / "record")) < 0.1
    np.testing.assert_array_equal(load_checkpoint_record(tmp_path / "record")[0], table)


@pytest.mark.parametrize(("max_labels", "expected"), [(4, [1, 0, 2, 3]), (3, [0, 1, 2, 3])], ids=["optimal", "greedy"])
def test_label_matching_is_greedy_only_above_its_limit(max_labels, expected, monkeypatch):
    monkeypatch.setattr(label_matching, "MAX_OPTIMALLY_MATCHED_LABELS", max_labels)
    order = label_matching.match_labels(np.array([0, 0, 1, 2]), np.array([0, 1, 0, 2]), np.array([5, 4, 4, 1.0]), 4)
    assert order.tolist() == expected


def test_greedy_matching_recovers_a_permutation_of_noisy_labels():
    n_labels = label_matching.MAX_OPTIMALLY_MATCHED_LABELS + 1
    rng = np.random.default_rng(0)
    permutation = rng.permutation(n_labels)
    expected = np.tile(np.arange(n_labels), 3)
    actual = np.concatenate([permutation, permutation, rng.permutation(n_labels)])
    order = label_matching.match_labels(expected, actual, np.ones(len(actual)), n_labels)
    np.testing.assert_array_equal(order, permutation)
