"""`target_cluster_size` and `max_cluster_size`."""

import re
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.optimize import linear_sum_assignment
from support.budgets import override_budget
from support.fits import assert_identical
from support.sizes import assert_consistent, compute_distances, fit_model, make_uneven_rows

from lakm_scale import LearningAugmentedKMeans, partition_rows
from lakm_scale.errors import InputError


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("limit", [200, 300])
def test_limit_holds_and_report_matches_oracle(small_partitions, metric, limit):
    points = make_uneven_rows(4000)
    model = fit_model(points, n_clusters=20, max_cluster_size=limit, metric=metric)
    assert np.bincount(fit_model(points, n_clusters=20, metric=metric).labels_).max() > 400
    assert np.bincount(model.labels_).max() <= limit
    assert_consistent(model, points)


def test_training_for_balance_displaces_few_rows():
    points = make_uneven_rows(4000)
    balanced = fit_model(points, n_clusters=20, max_cluster_size=300)
    unbalanced = fit_model(points, n_clusters=20)
    excess_count = np.maximum(np.bincount(unbalanced.labels_) - 300, 0).sum()
    assert balanced.report_["sizes"]["displaced_rows"] < excess_count / 2
    np.testing.assert_array_equal(balanced.predict(points), compute_distances(balanced, points).argmin(axis=1))


def test_equal_sizes_cost_little_more_than_optimal_assignment():
    points = make_uneven_rows(600)
    model = fit_model(points, n_clusters=6, max_cluster_size=100)
    slot_costs = np.repeat(compute_distances(model, points), 100, axis=1)
    assert np.bincount(model.labels_).tolist() == [100] * 6
    assert model.inertia_ <= 1.05 * slot_costs[linear_sum_assignment(slot_costs)].sum()


def test_loose_limit_changes_nothing():
    points = make_uneven_rows(2000)
    model = fit_model(points, n_clusters=5, max_cluster_size=2000)
    assert model.report_["sizes"] == {"displaced_rows": 0, "retrained_clusters": 0, "splits": 0, "merges": 0}
    assert model.inertia_ == pytest.approx(fit_model(points, n_clusters=5).inertia_, rel=0.01)


@pytest.mark.parametrize(("duplicate_count", "limit"), [(3000, 75), (1500, 75), (1500, 120), (3000, 100)])
def test_limit_holds_for_duplicate_rows(small_partitions, duplicate_count, limit):
    points = make_uneven_rows(3000)
    points[:duplicate_count] = points[-1]
    model = fit_model(points, n_clusters=40, max_cluster_size=limit)
    assert np.bincount(model.labels_).max() <= limit
    assert_consistent(model, points)


def test_duplicate_rows_get_several_centers():
    points = make_uneven_rows(3000)
    points[:600] = 3
    model = fit_model(points, n_clusters=40, max_cluster_size=150)
    assert len(np.unique(model.labels_[:600])) >= 4
    assert model.report_["sizes"]["displaced_rows"] < 150


def test_unrefined_method_keeps_centers_and_evicts_cheapest_rows():
    points = np.array([0, 1, 2, 3, 4, 10], np.float32)[:, None]
    model = fit_model(points, [0, 0, 0, 0, 0, 1], method="mean", max_cluster_size=3)
    assert model.cluster_centers_.tolist() == [[2], [10]]
    assert model.labels_.tolist() == [0, 0, 0, 1, 1, 1]
    assert model.inertia_ == 4 + 1 + 0 + 49 + 36 + 0


def test_limit_counts_rows_whatever_their_weights(small_partitions):
    points = make_uneven_rows(3000)
    weights = np.random.default_rng(0).integers(0, 4, len(points)).astype(float)
    points[::100] = np.nan
    model = fit_model(points, None, weights, n_clusters=10, max_cluster_size=297, on_nonfinite="skip")
    is_valid = model.labels_ >= 0
    np.testing.assert_array_equal(is_valid, ~np.isnan(points[:, 0]))
    assert np.bincount(model.labels_[is_valid]).tolist() == [297] * 10
    distances = compute_distances(model, points[is_valid])[np.arange(2970), model.labels_[is_valid]]
    assert model.inertia_ == pytest.approx(distances @ weights[is_valid], rel=1e-9)


def test_limit_holds_with_sampled_training_rows_and_large_k_training(monkeypatch, small_partitions):
    override_budget(monkeypatch, "sizes", rows_per_cluster=50, min_training_rows=0)
    override_budget(monkeypatch, "large_k", min_clusters=16, max_cell_pieces=1)
    points = make_uneven_rows(6000)
    model = fit_model(points, n_clusters=30, max_cluster_size=300, assignment="approximate")
    assert np.bincount(model.labels_).max() <= 300
    assert_consistent(model, points)


def test_result_is_independent_of_executor_and_selection_passes(monkeypatch, small_partitions, client):
    points = make_uneven_rows(4000)
    points[:700] = points[-1]
    predictions = np.arange(len(points)) % 20
    parameters = {"max_cluster_size": 205, "max_changed_fraction": 0.6}
    expected = fit_model(points, predictions, n_jobs=1, **parameters)
    override_budget(monkeypatch, "sizes", max_collected_keys=8, max_histogram_bins=2**12)
    assert_identical(fit_model(points, predictions, n_jobs=2, **parameters), expected)
    assert_identical(fit_model(points, predictions, client=client, **parameters), expected)


@pytest.mark.parametrize(("row_count", "expected_count"), [(1000, 10), (1001, 11), (50, 1)])
def test_target_size_sets_cluster_count(row_count, expected_count):
    model = fit_model(make_uneven_rows(row_count), target_cluster_size=100, max_cluster_size=100)
    assert len(model.cluster_centers_) == expected_count


def test_remedies_for_infeasible_limit_work():
    points = make_uneven_rows(1001)
    with pytest.raises(InputError, match="cannot hold the 1,001 rows") as error:
        fit_model(points, n_clusters=10, max_cluster_size=100)
    limit, n_clusters = map(int, re.findall(r"at least (\d+)", str(error.value)))
    assert np.bincount(fit_model(points, n_clusters=10, max_cluster_size=limit).labels_).max() == 101
    assert np.bincount(fit_model(points, n_clusters=n_clusters, max_cluster_size=100).labels_).max() <= 100


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_clusters": 3, "target_cluster_size": 10}, "Omit one of them"),
        ({"target_cluster_size": 10, "max_cluster_size": 9}, "at least target_cluster_size=10"),
        ({"max_cluster_size": 1.5}, "max_cluster_size must be a positive integer"),
        ({"max_cluster_size": 50, "compute_labels": False}, "compute_labels=True"),
        ({"max_changed_fraction": 1.5}, "from 0 to 1"),
        ({"max_changed_fraction": 0.1}, "has none"),
        ({"target_cluster_size": 10, "init": np.eye(8), "refine": False}, "default method"),
    ],
)
def test_impossible_combinations_are_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        LearningAugmentedKMeans(**parameters).fit(make_uneven_rows(100))


def test_labels_of_dask_frame_are_those_of_fit():
    import dask.dataframe as dd
    import pandas as pd

    points = make_uneven_rows(1000)
    frame = dd.from_pandas(pd.DataFrame(points, columns=list("abcdefgh")), npartitions=3)
    model = fit_model(frame, n_clusters=5, max_cluster_size=200)
    assert frame.assign(cluster=model.labels_).compute()["cluster"].value_counts().tolist() == [200] * 5


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_partitions_have_labels_of_fit_only_for_its_input(tmp_path, metric):
    points = make_uneven_rows(1000)
    model = fit_model(points, n_clusters=5, max_cluster_size=200, metric=metric)

    def count_rows(name, rows, **options):
        partition_rows(model, rows, tmp_path / name, **options)
        return np.bincount(pq.read_table(tmp_path / name)["cluster"].to_numpy().astype(int)).tolist()

    nearest_sizes = np.bincount(model.predict(points)).tolist()
    assert count_rows("same", points) == [200] * 5 != nearest_sizes
    assert count_rows("reversed", points[::-1]) == nearest_sizes
    assert count_rows("nearest", points, use_fit_labels=False) == nearest_sizes
    model = fit_model(points, None, np.arange(1000.0), n_clusters=5, max_cluster_size=200, metric=metric)
    with pytest.raises(InputError, match="weighted fit"):
        count_rows("weighted", points)
    assert count_rows("weighted", points, use_fit_labels=True) == [200] * 5


@pytest.mark.slow
def test_fit_stays_within_advised_memory_limit(tmp_path):
    path = tmp_path / "points.npy"
    np.save(path, np.tile(make_uneven_rows(600_000), 4))
    parameters = {"n_clusters": 50, "max_cluster_size": 13_000, "n_jobs": 1}
    fit_model(np.load(path)[:60_000], **parameters | {"max_cluster_size": 1300})  # loads the kernels
    with pytest.raises(InputError, match="memory_limit") as error:
        fit_model(path, memory_limit="40MB", **parameters)
    limit_mib = int(re.search(r"at least '(\d+)MiB'", str(error.value))[1])
    tracemalloc.start()
    try:
        model = fit_model(path, memory_limit=f"{limit_mib}MiB", **parameters)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < limit_mib * 2**20
    assert np.bincount(np.asarray(model.labels_)).max() <= 13_000
