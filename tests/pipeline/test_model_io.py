"""The stored format of a saved model."""

import json

import numpy as np
import pandas as pd
import pytest
from crc32c import crc32c
from sklearn.base import clone

from lakm_scale import KCenter, LearningAugmentedKMeans, load_model


def test_load_model_reads_format_version_1(tmp_path):
    """Models outlive releases: if this fails, the format has changed and needs a migration."""
    centers = np.array([[0.0, 0.0], [4.0, 3.0]])
    np.save(tmp_path / "centers.npy", centers)
    record = {
        "version": 1,
        "estimator": "LearningAugmentedKMeans",
        "parameters": {"method": "det", "alpha": [0.1, 0.2], "n_clusters": None, "random_state": 0},
        "attributes": {"n_features_in_": 2, "classes_": ["cat", "dog"], "alpha_": 0.1, "inertia_": 1.5},
        "centers_checksum": crc32c(centers.data),
    }
    (tmp_path / "report.json").write_text(json.dumps({"method": "det", "cost": 1.5, "model": record}))
    model = load_model(tmp_path)
    assert isinstance(model, LearningAugmentedKMeans)
    assert (model.method, model.alpha_, model.inertia_, model.report_["cost"]) == ("det", 0.1, 1.5, 1.5)
    assert model.predict([[1, 0], [5, 5]]).tolist() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("estimator", "parameter_keys", "attribute_keys"),
    [
        (
            LearningAugmentedKMeans(2),
            "alpha compute_labels eps method metric n_candidates n_clusters on_nonfinite random_state refine "
            "sample_size tol unlabeled",
            "alpha_ classes_ feature_names_in_ inertia_ metric_ n_features_in_",
        ),
        (
            KCenter(2),
            "extra_centers n_clusters n_outliers on_nonfinite radius random_state",
            "classes_ feature_names_in_ inertia_ n_features_in_ n_outliers_ radius_",
        ),
    ],
)
def test_saved_model_has_stable_keys(estimator, parameter_keys, attribute_keys, tmp_path):
    frame = pd.DataFrame({"a": [0.0, 1, 10, 11], "b": [0.0, 0, 1, 1]})
    model = clone(estimator).set_params(on_nonfinite="skip", random_state=0).fit(frame)
    model.save(tmp_path / "model")
    record = json.loads((tmp_path / "model/report.json").read_text())["model"]
    assert sorted(record) == ["attributes", "centers_checksum", "estimator", "parameters", "version"]
    assert sorted(record["parameters"]) == parameter_keys.split()
    assert sorted(record["attributes"]) == attribute_keys.split()
    loaded = load_model(tmp_path / "model")
    assert loaded.on_nonfinite == "skip"
    for key in attribute_keys.split():
        np.testing.assert_array_equal(getattr(loaded, key), getattr(model, key), strict=True)
