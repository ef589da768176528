"""`plan` and `fit` accept and reject the same values of alpha."""

import pytest
from support import oracles

from lakm_scale import LearningAugmentedKMeans, LearningAugmentedKMedian
from lakm_scale.errors import InputError


@pytest.mark.parametrize("action", ["plan", "fit"])
@pytest.mark.parametrize(
    ("method", "eps", "valid_alpha", "invalid_alpha"),
    [("ergun", None, 0.2, 0.21), ("fast-estimation", 0.5, 0.39, 0.4), ("fast-filtering-guaranteed", 1, 0.24, 0.25)],
)
def test_alpha_limit_is_enforced(action, method, eps, valid_alpha, invalid_alpha):
    points, predicted, _ = oracles.make_blobs(300, 2, 3)
    getattr(LearningAugmentedKMeans(method=method, eps=eps, alpha=valid_alpha), action)(points, predicted)
    with pytest.raises(InputError, match="alpha must be in"):
        getattr(LearningAugmentedKMeans(method=method, eps=eps, alpha=invalid_alpha), action)(points, predicted)


def test_kmeans_alpha_limit_does_not_apply_to_kmedian():
    points, predicted, _ = oracles.make_blobs(300, 2, 3)
    model = LearningAugmentedKMedian(method="ergun", alpha=0.3)
    model.plan(points, predicted)
    assert model.fit(points, predicted).alpha_ == 0.3
