"""Experiments read saved models and stores from S3, with the `storage_options` that they are given."""

import numpy as np
import pytest
from support import oracles

from lakm_scale import LearningAugmentedKMeans, convert, corrupt, evaluate, reference_clustering
from lakm_scale.experiments.instances import write_instance


@pytest.mark.slow
def test_experiments_accept_model_on_s3(bucket, s3_options, tmp_path):
    points, predicted, _ = oracles.make_blobs(600, 4, 3)
    store = convert(points, tmp_path / "store")
    model = LearningAugmentedKMeans(method="mean").fit(points, predicted)
    url = f"{bucket}/model"
    options = {"storage_options": s3_options}
    model.save(url, **options)
    assert evaluate(url, predicted, points, **options) == evaluate(model, predicted, points)
    assert reference_clustering(points, centers=url, **options).cost == pytest.approx(model.inertia_)
    np.testing.assert_array_equal(corrupt(points, url, 0, **options), model.labels_)
    instance = write_instance(store, tmp_path / "instance", 0.1, centers=url, **options)
    assert instance["reference_cost"] == pytest.approx(model.inertia_)
