"""`load_model`: open a saved model as an estimator."""

from typing import Any

from lakm_scale.estimators.base import BaseClusterer
from lakm_scale.estimators.kcenter import KCenter
from lakm_scale.estimators.kmeans import LearningAugmentedKMeans
from lakm_scale.estimators.kmedian import LearningAugmentedKMedian
from lakm_scale.estimators.thresholded_kmeans import ThresholdedKMeans
from lakm_scale.io.locations import LocationLike, resolve_location
from lakm_scale.pipeline.model_io import read_model

ESTIMATOR_CLASSES: dict[str, type[BaseClusterer]] = {
    estimator_class.__name__: estimator_class
    for estimator_class in (LearningAugmentedKMeans, LearningAugmentedKMedian, ThresholdedKMeans, KCenter)
}


def load_model(path: LocationLike, *, storage_options: dict[str, Any] | None = None) -> Any:
    """Read the directory that `save` or `lakm fit` wrote. Nothing is unpickled.

    Parameters
    ----------
    path : local path or object storage URL
    storage_options : dict, optional
        fsspec options for a URL.

    Returns
    -------
    A fitted estimator of the class that was saved.
    """
    model = read_model(resolve_location(path, storage_options))
    return ESTIMATOR_CLASSES[model.parameters.ESTIMATOR_NAME].from_fitted_model(model)
