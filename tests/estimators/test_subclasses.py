"""A user's subclass, with parameters and fitted attributes of its own."""

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler
from support import oracles

from lakm_scale import LearningAugmentedKMeans, load_model


class ScalingKMeans(LearningAugmentedKMeans):
    def __init__(self, with_mean=True):
        super().__init__(method="mean")
        self.with_mean = with_mean

    def fit(self, X, y):
        self.scaler_ = StandardScaler(with_mean=self.with_mean).fit(X)
        return super().fit(self.scaler_.transform(X), y)

    def predict(self, X):
        return super().predict(self.scaler_.transform(X))


def test_clone_of_subclass_without_client_parameter():
    assert clone(ScalingKMeans(with_mean=False)).get_params() == {"with_mean": False}


def test_subclass_keeps_its_attributes_and_is_saved_as_base_class(tmp_path):
    points, predicted, _ = oracles.make_blobs(300, 4, 3)
    model = ScalingKMeans().fit(points, predicted)
    np.testing.assert_array_equal(model.predict(points), model.labels_)
    model.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert type(loaded) is LearningAugmentedKMeans
    np.testing.assert_array_equal(loaded.predict(model.scaler_.transform(points)), model.labels_)
