"""The pickle of an estimator whose labels stay on disk."""

import pickle
import shutil

import numpy as np
import pytest

from lakm_scale import LearningAugmentedKMeans, StoreError, load_model

LABELS = np.arange(60) % 3
POINTS = np.random.default_rng(0).normal(size=(60, 3)) + 10 * LABELS[:, None]


@pytest.mark.parametrize("classes", [np.array([4, 7, 300]), np.array(["a", "b", "c"])])
def test_pickle_references_saved_labels_without_internal_classes(classes, tmp_path):
    directory = tmp_path / "model"
    LearningAugmentedKMeans(method="mean").fit(POINTS, classes[LABELS]).save(directory)
    data = pickle.dumps(load_model(directory))
    assert b"lakm_scale." not in data  # the estimator's module is the package itself
    np.testing.assert_array_equal(pickle.loads(data).labels_, classes[LABELS])

    shutil.rmtree(directory)
    restored = pickle.loads(data)
    np.testing.assert_array_equal(restored.predict(POINTS), classes[LABELS])
    with pytest.raises(StoreError, match="replaced, moved or deleted"):
        np.asarray(restored.labels_)
