"""A model passed as `init` supplies its classes and its metric."""

import numpy as np
import pandas as pd
import pytest

from lakm_scale import InputError, LearningAugmentedKMeans, LearningAugmentedKMedian, convert, export, load_model

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(4, size=400)
POINTS = 20 * RNG.normal(size=(4, 5))[TRUTH] + RNG.normal(size=(400, 5))
TEXT = np.array(["-ant", "bee", "cat", "dog"])
SPARSE_INTEGERS = np.array([3, 10, 11, 500])


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit_kmeans(points, labels=None, **parameters):
    return LearningAugmentedKMeans(random_state=0, **parameters).fit(points, labels)


@pytest.mark.parametrize("classes", [TEXT, SPARSE_INTEGERS])
@pytest.mark.parametrize("init_kind", ["directory", "estimator", "table"])
def test_rows_without_predictions_get_the_classes_of_init(classes, init_kind):
    initial_model = fit_kmeans(POINTS, classes[TRUTH], method="mean")
    initial_model.save("model")
    export(initial_model, centers="centers.csv")
    model = fit_kmeans(
        POINTS, init={"directory": "model", "estimator": initial_model, "table": "centers.csv"}[init_kind]
    )
    np.testing.assert_array_equal(model.labels_, classes[TRUTH])


@pytest.mark.parametrize("classes", [TEXT, SPARSE_INTEGERS, np.arange(4)])
@pytest.mark.parametrize("method", ["auto", "mean", "det"])
def test_centers_are_matched_by_value_with_one_class_absent_and_one_new(classes, method):
    initial_model = fit_kmeans(POINTS[TRUTH != 1], classes[TRUTH[TRUTH != 1]], method="mean")
    initial_model.save("model")
    row_mask = TRUTH != 0
    model = fit_kmeans(POINTS[row_mask], classes[TRUTH[row_mask]], init="model", method=method)
    np.testing.assert_array_equal(model.classes_, classes)
    np.testing.assert_array_equal(model.labels_, classes[TRUTH[row_mask]])
    np.testing.assert_array_equal(model.predict(POINTS), classes[TRUTH])  # the absent class still has its center


def test_integer_classes_match_the_same_labels_as_text():
    fit_kmeans(POINTS, SPARSE_INTEGERS[TRUTH], method="mean").save("model")
    model = fit_kmeans(POINTS, SPARSE_INTEGERS.astype(str)[TRUTH], init="model")
    np.testing.assert_array_equal(model.labels_, SPARSE_INTEGERS[TRUTH])


def test_unrelated_labels_are_refused_and_plain_centers_pair_by_position():
    fit_kmeans(POINTS, TRUTH, method="mean").save("model")
    with pytest.raises(InputError, match=r"None of the labels.*centers\.npy"):
        fit_kmeans(POINTS, TEXT[TRUTH], init="model")
    np.testing.assert_array_equal(fit_kmeans(POINTS, TEXT[TRUTH], init="model/centers.npy").labels_, TEXT[TRUTH])


def test_n_clusters_must_count_the_new_classes():
    initial_model = fit_kmeans(POINTS[TRUTH > 0], TEXT[TRUTH[TRUTH > 0]], method="mean")
    with pytest.raises(InputError, match="add 1 classes, but n_clusters is 3"):
        fit_kmeans(POINTS, TEXT[TRUTH], init=initial_model, n_clusters=3)


def test_metric_of_init_is_used_and_saved_unless_overridden():
    fit_kmeans(POINTS, TRUTH, metric="cosine").save("model")
    model = fit_kmeans(POINTS, init="model")
    assert model.inertia_ == fit_kmeans(POINTS, init="model/centers.npy", metric="cosine").inertia_
    model.save("refit")
    assert load_model("refit").metric == "cosine"
    assert load_model("refit").score(3 * POINTS) == pytest.approx(-model.inertia_)
    assert fit_kmeans(POINTS, init="model", metric="euclidean").metric_ == "euclidean"


def test_unsupported_metric_of_init_is_rejected():
    LearningAugmentedKMedian(metric="manhattan", random_state=0).fit(POINTS, TRUTH).save("model")
    assert LearningAugmentedKMedian(init="model", random_state=0).fit(POINTS).metric_ == "manhattan"
    with pytest.raises(InputError, match="metric='manhattan'"):
        fit_kmeans(POINTS, init="model")
    np.testing.assert_array_equal(fit_kmeans(POINTS, init="model", metric="euclidean").labels_, TRUTH)


@pytest.mark.parametrize("as_store", [False, True])
def test_columns_in_another_order_than_those_of_init_are_refused(as_store):
    frame = pd.DataFrame(POINTS, columns=list("abcde"))
    fit_kmeans(frame, TRUTH, method="mean").save("model")
    swapped = frame[list("bacde")]
    with pytest.raises(InputError, match="feature 0 is 'b'"):
        fit_kmeans(convert(swapped, "store") if as_store else swapped, init="model")


@pytest.mark.parametrize("estimator", [LearningAugmentedKMeans, LearningAugmentedKMedian])
def test_unlabeled_rows_never_get_the_label_of_an_absent_class(estimator):
    initial_model = fit_kmeans(POINTS, TEXT[TRUTH], method="mean")
    row_mask = TRUTH != 2
    model = estimator(init=initial_model, random_state=0).fit(POINTS[row_mask])
    np.testing.assert_array_equal(model.labels_, TEXT[TRUTH[row_mask]])
    np.testing.assert_array_equal(model.cluster_centers_[2], initial_model.cluster_centers_[2])


def test_empty_numbered_cluster_is_reused_without_predictions():
    initial_model = fit_kmeans(POINTS, TRUTH, method="mean")
    assert min(fit_kmeans(POINTS[TRUTH != 2], init=initial_model).report_["clusters"]["size"]) > 0


def test_integer_labels_outside_classes_are_center_indices():
    initial_model = fit_kmeans(POINTS, TEXT[TRUTH], method="mean")
    np.testing.assert_array_equal(
        fit_kmeans(POINTS[TRUTH > 0], TRUTH[TRUTH > 0], init=initial_model).predict(POINTS), TRUTH
    )
