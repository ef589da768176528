"""What the scikit-learn adapters add to the functional core: parameters, mutable attributes and pickling."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.exceptions import NotFittedError
from support import oracles

from lakm_scale import InputError, KCenter, LearningAugmentedKMeans, Plots
from lakm_scale.estimators.loading import ESTIMATOR_CLASSES
from lakm_scale.pipeline.job_options import JobOptions
from lakm_scale.pipeline.parameters import PARAMETER_CLASSES

POINTS, PREDICTED, _ = oracles.make_blobs(300, 4, 3)


class RecordingUnpickler(pickle.Unpickler):
    """Records the names of this package that a pickle refers to."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.package_names = set()

    def find_class(self, module, name):
        if module.startswith("lakm_scale"):
            self.package_names.add(f"{module}.{name}")
        return super().find_class(module, name)


def fit_means():
    return LearningAugmentedKMeans(method="mean").fit(POINTS, PREDICTED)


@pytest.mark.parametrize("name", PARAMETER_CLASSES)
def test_estimator_defaults_equal_those_of_functional_core(name):
    assert ESTIMATOR_CLASSES[name]().get_params() == PARAMETER_CLASSES[name]().to_dict() | vars(JobOptions())


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("name", ESTIMATOR_CLASSES)
def test_pickle_refers_only_to_public_class_name(name, is_on_disk, tmp_path):
    np.save(tmp_path / "points.npy", POINTS)
    X = tmp_path / "points.npy" if is_on_disk else POINTS
    model = ESTIMATOR_CLASSES[name](3, random_state=0).fit(X, PREDICTED)
    unpickler = RecordingUnpickler(pickle.dumps(model))
    restored = unpickler.load()
    assert unpickler.package_names == {f"lakm_scale.{name}"}
    assert str(restored.report_) == str(model.report_)
    np.testing.assert_array_equal(restored.labels_, model.labels_)
    np.testing.assert_array_equal(restored.predict(POINTS), model.predict(POINTS))


def test_predict_uses_assigned_centers_and_classes():
    model = fit_means()
    expected = model.predict(POINTS)
    model.cluster_centers_ = model.cluster_centers_[::-1].copy()
    np.testing.assert_array_equal(model.predict(POINTS), 2 - expected)
    model.classes_ = np.array([30, 20, 10])
    np.testing.assert_array_equal(model.predict(POINTS), 10 + 10 * expected)


def test_predict_with_assigned_centers_needs_no_fit():
    model = LearningAugmentedKMeans(metric="cosine")
    model.cluster_centers_ = np.eye(2)
    assert model.predict([[1, 9], [9, 1]]).tolist() == [1, 0]
    assert model.score([[0, 9]]) == 0


def test_predict_uses_job_options_set_after_fit():
    model = fit_means()
    nonfinite_row = np.full((1, 4), np.nan)
    with pytest.raises(InputError, match="row 0 "):
        model.predict(nonfinite_row)
    assert model.set_params(on_nonfinite="skip").predict(nonfinite_row).tolist() == [-1]


def test_plan_leaves_fitted_attributes_unchanged():
    model = fit_means()
    model.plan(pd.DataFrame(POINTS[:, :2], columns=["a", "b"]), PREDICTED)
    assert model.n_features_in_ == 4
    assert not hasattr(model, "feature_names_in_")


def test_init_accepts_scikit_learn_estimator():
    reference = KMeans(3, n_init=1, random_state=0).fit(POINTS)
    model = LearningAugmentedKMeans(init=reference, random_state=0).fit(POINTS)
    assert model.inertia_ <= reference.inertia_ * (1 + 1e-9)


def test_load_rejects_model_of_another_class(tmp_path):
    fit_means().save(tmp_path / "model")
    with pytest.raises(InputError, match="holds a LearningAugmentedKMeans"):
        KCenter.load(tmp_path / "model")


def test_unfitted_estimator_raises_not_fitted_error(tmp_path):
    with pytest.raises(NotFittedError):
        KCenter().save(tmp_path / "model")
    with pytest.raises(NotFittedError):
        Plots(KCenter())


def test_notebook_display_escapes_class_name():
    subclass = type("<i>", (LearningAugmentedKMeans,), {})
    html = subclass(method="mean").fit(POINTS, PREDICTED)._repr_mimebundle_()["text/html"]
    assert html.startswith("<p><b>&lt;i&gt;</b></p>")
    assert "<table" in html
