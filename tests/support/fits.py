"""One estimator for each method, and data that is much larger than the sample of a fit."""

import numpy as np

from lakm_scale import KCenter, LearningAugmentedKMeans, LearningAugmentedKMedian, ThresholdedKMeans
from support import oracles

KMEANS_METHODS = [
    "auto",
    "mean",
    "fast-filtering",
    "fast-filtering-guaranteed",
    "fast-sampling",
    "fast-estimation",
    "det",
    "ergun",
]
MODELS = {
    **{method: LearningAugmentedKMeans(method=method) for method in KMEANS_METHODS},
    **{
        f"{metric} {method}": LearningAugmentedKMedian(method=method, metric=metric)
        for method in ("auto", "fast-sampling", "nguyen", "ergun")
        for metric in ("euclidean", "manhattan")
    },
    "thresholded": ThresholdedKMeans(3),
    "k-center": KCenter(3),
}


def make_model(name, **parameters):
    """Return a new seeded estimator for the key `name` of `MODELS`."""
    template = MODELS[name]
    defaults = {"random_state": 0} | ({"alpha": 0.1} if hasattr(template, "alpha") else {})
    return type(template)(**template.get_params() | defaults | parameters)


def make_rows(n_rows=40_000, dtype="float32", n_features=6):
    """Return the points and the predicted labels of three clusters."""
    points, predicted, _ = oracles.make_blobs(n_rows, n_features, 3, dtype, spread=30)
    return points, predicted


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(np.asarray(actual.labels_), np.asarray(expected.labels_))
    assert actual.inertia_ == expected.inertia_


def count_tasks(model, report_key="tasks"):
    return sum(phase[report_key] for phase in model.report_["phases"])
