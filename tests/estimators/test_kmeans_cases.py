"""Small inputs whose expected results can be computed by hand."""

import numpy as np
import pytest

from lakm_scale import InputError, LearningAugmentedKMeans


def make_column(*values, dtype=np.float64):
    return np.array(values, dtype)[:, None]


def fit_kmeans(X, y=None, weights=None, method="mean", **options):
    return LearningAugmentedKMeans(method=method, random_state=0, **options).fit(X, y, weights)


def test_float32_sums_do_not_saturate():
    model = fit_kmeans(np.tile(make_column(0, 2, dtype="f4"), (10_485_760, 1)), np.zeros(20_971_520, np.int8))
    assert (model.cluster_centers_.item(), model.inertia_) == (1, 20_971_520)


def test_cost_avoids_catastrophic_cancellation():
    assert fit_kmeans(make_column(4095.75, 4096.25, -4095.75, -4096.25, dtype="f4"), [0, 0, 1, 1]).inertia_ == 0.25


def test_predict_resolves_near_ties_far_from_origin():
    model = fit_kmeans(make_column(10000, 10001, -20001, dtype="f4"), [0, 1, 2])
    assert model.predict(make_column(10000.625, 10000.375, dtype="f4")).tolist() == [1, 0]


def test_float16_sums_do_not_overflow():
    model = fit_kmeans(np.full((4096, 16), 1000, np.float16), np.zeros(4096, int))
    assert (model.cluster_centers_ == 1000).all()
    assert model.inertia_ == 0


@pytest.mark.parametrize(("values", "dtype", "center"), [((0, 255), "u1", 127.5), ((-128, 127), "i1", -0.5)])
def test_integer_sums_do_not_overflow(values, dtype, center):
    model = fit_kmeans(make_column(*values, dtype=dtype), [0, 0])
    assert (model.cluster_centers_.item(), model.inertia_) == (center, 32512.5)


@pytest.mark.parametrize("method", ["mean", "auto", "fast-filtering"])
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_nonfinite_rows_raise_or_are_skipped(nonfinite_value, method):
    X = make_column(0, 2, nonfinite_value, 10, 12)
    y = [0, 0, 0, 1, 1]
    with pytest.raises(InputError, match="row 2 "):
        fit_kmeans(X, y, method=method)
    model = fit_kmeans(X, y, method=method, on_nonfinite="skip")
    assert model.cluster_centers_.ravel().tolist() == [1, 11]
    assert model.labels_.tolist() == model.predict(X).tolist() == [0, 0, -1, 1, 1]
    assert model.report_["input"]["skipped_rows"] == 1
    assert np.isnan(model.transform(X)).all(axis=1).tolist() == [False, False, True, False, False]


def test_cluster_without_predictions_takes_highest_cost_row():
    model = fit_kmeans(make_column(100, 102, 110, 112), [0, 0, 2, 2], n_clusters=3)
    assert model.cluster_centers_[[0, 2]].ravel().tolist() == [101, 111]
    assert model.cluster_centers_[1].item() in (100, 102, 110, 112)
    assert (model.classes_.tolist(), model.inertia_) == ([0, 1, 2], 3)
    assert "No row was predicted for 1 of the clusters: 1." in model.report_["notes"]


@pytest.mark.parametrize("method", ["fast-filtering", "auto"])
def test_fit_preserves_clusters_of_one_and_two_rows(method):
    X = np.concatenate([make_column(-500, 500, 502), np.random.default_rng(0).normal(size=(1000, 1))])
    centers = fit_kmeans(X, [0, 1, 1] + [2] * 1000, method=method, alpha=0.49).cluster_centers_
    np.testing.assert_allclose(centers.ravel(), [-500, 501, 0], atol=0.5)
    assert centers[0] == -500


@pytest.mark.parametrize("method", ["mean", "auto", "fast-filtering"])
def test_identical_rows_have_zero_cost(method):
    assert fit_kmeans(np.tile([3.0, 4.0], (100, 1)), np.arange(100) % 5, method=method).inertia_ == 0


@pytest.mark.parametrize("missing", [-1, np.nan, None])
def test_fit_labels_rows_without_predictions(missing):
    model = fit_kmeans(make_column(0, 1, 2, 10, 11, 12), [0, missing, missing, 1, missing, missing], method="auto")
    assert model.labels_.tolist() == [0, 0, 0, 1, 1, 1]
    assert (model.cluster_centers_.ravel().tolist(), model.inertia_) == ([1, 11], 4)


def test_empty_cluster_keeps_initial_center():
    model = fit_kmeans(make_column(1, 3, 11, 13), [0, 0, 1, 1], init=make_column(0, 10, 50))
    assert model.cluster_centers_.ravel().tolist() == [2, 12, 50]
    assert model.report_["clusters"]["shift"] == [2, 2, 0]


@pytest.mark.parametrize("method", ["mean", "auto"])
def test_cosine_metric_normalizes_rows_and_rejects_zero_row(method):
    X = np.array([[1.0, 0], [0, 100], [0, 0]])
    with pytest.raises(InputError, match="row 2 is all zero"):
        fit_kmeans(X, [0, 0, 0], method=method, metric="cosine")
    model = fit_kmeans(X, [0, 0, 0], method=method, metric="cosine", on_nonfinite="skip")
    np.testing.assert_allclose(model.cluster_centers_, [[0.5**0.5, 0.5**0.5]])
    np.testing.assert_allclose([model.inertia_, -model.score(X), np.nansum(model.transform(X))], 2 - 2**0.5)
    assert model.labels_.tolist() == [0, 0, -1]


@pytest.mark.parametrize("method", ["mean", "auto"])
def test_sample_weight_scales_center_and_cost(method):
    model = fit_kmeans(make_column(0, 10, 1e6), [0, 0, 0], [3, 1, 0], method=method)
    assert (model.cluster_centers_.item(), model.inertia_, model.labels_.tolist()) == (2.5, 75, [0, 0, 0])


@pytest.mark.parametrize(
    "label_values",
    [["dog", "cat"], [7, 10**12], [-5, 3], [2**63 + 1, 4], [True, False], [0.5, 2.5], ["=1+1", "é"]],
    ids=str,
)
def test_labels_keep_their_original_values(label_values):
    y = np.array(label_values, np.uint64 if 4 in label_values else None)[[0, 0, 1, 1, 1, 1]]
    model = fit_kmeans(make_column(0, 1, 2, 10, 11, 12), y, method="auto")
    assert model.classes_.tolist() == sorted(label_values)
    assert model.labels_.tolist() == [label_values[0]] * 3 + [label_values[1]] * 3
    assert model.predict(make_column(11, -4)).tolist() == label_values[::-1]


@pytest.mark.parametrize(
    ("labels", "n_clusters", "classes"),
    [([5, 9], 3, [0, 5, 9]), (["a", "b"], 3, ["a", "b", "cluster_0"]), ([0, 1], 3, [0, 1, 2]), (["a", "b"], 1, [0])],
)
def test_n_clusters_adds_unused_labels_or_merges_clusters(labels, n_clusters, classes):
    model = fit_kmeans(
        make_column(0, 1, 10, 11, 50, 51), np.repeat(labels, [2, 4]), method="auto", n_clusters=n_clusters
    )
    assert model.classes_.tolist() == classes
    if n_clusters == 3:
        assert (model.inertia_, model.labels_[0]) == (1.5, labels[0])


def test_minus_one_and_one_are_ambiguous():
    X = make_column(0, 1, 10, 11)
    y = [-1, -1, 1, 1]
    with pytest.raises(InputError, match="unlabeled=None"):
        fit_kmeans(X, y)
    assert fit_kmeans(X, y, unlabeled=None).labels_.tolist() == y
    assert fit_kmeans(X, y, unlabeled=-1).labels_.tolist() == [1] * 4
    assert fit_kmeans(X, ["?", "a", "b", "?"], unlabeled="?").labels_.tolist() == list("aabb")


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"y": [0, 0, 1]}, "3 values, but X has 4 rows"),
        ({}, {"sample_weight": [1, 1, -1, 1]}, "row 2 has weight -1"),
        ({}, {"sample_weight": [0, 0, 0, 0]}, "every weight is zero"),
        ({"method": "mean"}, {"y": None, "X": np.zeros((9, 1))}, "needs predicted labels"),
        ({"method": "best"}, {}, "method must be one of 'auto', .*got 'best'"),
        ({"n_clusters": 5}, {}, "n_samples=4, fewer than n_clusters=5"),
        ({"n_clusters": 2**22 + 1}, {}, "the limit is"),
        ({"n_clusters": 0}, {}, "n_clusters must be a positive integer"),
        ({"alpha": 1.0}, {}, r"alpha must be .* \[0, 1\)"),
        ({"tol": -1}, {}, "tol must be"),
        ({"init": np.zeros((2, 3))}, {}, r"shape \(n_clusters, 1\)"),
        ({"init": np.zeros((3, 1))}, {"y": list("aabb")}, "cannot be paired"),
        ({"init": "k-means++"}, {}, "takes earlier centers"),
        ({"memory_limit": "lots"}, {}, "memory_limit must be"),
        ({"memory_limit": 10}, {}, "Raise memory_limit"),
        ({"scratch_dir": "/no/such/directory"}, {}, "scratch_dir /no/such/directory is not a"),
        ({}, {"X": make_column(0, 1, 1e200, -1e200)}, "too large"),
    ],
)
def test_invalid_input_raises_and_clears_fitted_state(options, arguments, message):
    model = fit_kmeans(make_column(0, 1, 2, 3), [0, 0, 1, 1]).set_params(**{"method": "auto"} | options)
    with pytest.raises(InputError, match=message):
        model.fit(**{"X": make_column(0, 1, 2, 3), "y": [0, 0, 1, 1]} | arguments)
    assert not hasattr(model, "cluster_centers_")
    assert not hasattr(model, "labels_")
