"""`FittedModel`, the immutable result of a fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lakm_scale.algorithms.method import Objective
from lakm_scale.algorithms.registry import get_objective
from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.io.locations import Location, LocationLike
from lakm_scale.pipeline.parameters import DEFAULT_METRIC, Parameters
from lakm_scale.pipeline.report import Report
from lakm_scale.store.chunked_array import ChunkedArray
from lakm_scale.store.labels import LabelArray


@dataclass(frozen=True, kw_only=True, eq=False)
class FittedModel:
    """Everything that prediction, saving, export and plotting need from a fit.

    Attributes
    ----------
    parameters : Parameters
    centers : float64 ndarray of shape (n_clusters, n_features)
        In the space of the preprocessed rows, as are all costs and distances. Users see `user_centers`.
    classes : ndarray of shape (n_clusters,)
        The label of each center.
    report : Report
    metric : str
        The metric in use, never "auto".
    on_nonfinite : {"raise", "skip", "impute"}
        The job option of the fit. It is saved, and is the default of a loaded model.
    preprocessing : Preprocessing or None
        None unless the fit standardized or imputed.
    labels : LabelArray or None
        The label of each row, in input order. None if the fit computed no labels.
    inertia : float or None
        The exact cost over all rows but the outliers. None if the fit computed no labels.
    alpha : float or None
        The selected error rate of the predictions.
    radius : float or None
        The largest distance of a row that is not an outlier. None unless the estimator excludes outliers.
    n_outliers : int or None
        The number of excluded rows. None unless the estimator excludes outliers.
    header_names : str ndarray of shape (n_features,) or None
        Feature names from the header of a file or store.
    frame_names : object ndarray of shape (n_features,) or None
        Feature names that scikit-learn took from a data frame.
    directory : str or None
        Where the model was loaded from. It is text, so that a pickle contains no credentials.
    """

    parameters: Parameters
    centers: np.ndarray
    classes: np.ndarray
    report: Report
    metric: str = DEFAULT_METRIC
    on_nonfinite: str = "raise"
    preprocessing: Preprocessing | None = None
    labels: LabelArray | None = None
    inertia: float | None = None
    alpha: float | None = None
    radius: float | None = None
    n_outliers: int | None = None
    header_names: np.ndarray | None = None
    frame_names: np.ndarray | None = None
    directory: str | None = None

    @property
    def n_features(self) -> int:
        return self.centers.shape[1]

    @property
    def standardizes(self) -> bool:
        return self.preprocessing is not None and self.preprocessing.standardizes

    @property
    def user_centers(self) -> np.ndarray:
        """`centers` in the units of the input."""
        return self.restore_units(self.centers)

    def restore_units(self, points: np.ndarray) -> np.ndarray:
        """Return the (n_rows, n_features) preprocessed `points` in the units of the input."""
        return points if self.preprocessing is None else self.preprocessing.restore_units(points)

    @property
    def feature_names(self) -> np.ndarray | None:
        """The name of each feature, if the input had names."""
        return self.frame_names if self.header_names is None else self.header_names

    @property
    def n_iterations(self) -> int:
        """The number of passes that labeled every row. It is 0 if the fit computed no labels."""
        return sum(phase["passes"] for phase in self.report.get("phases", ()) if phase["name"] == "assign")

    @property
    def objective(self) -> Objective:
        """The cost function and distances of this estimator and metric."""
        return get_objective(self.parameters.FAMILY, self.metric)

    @property
    def outlier_radius(self) -> float:
        """The distance beyond which a prediction is -1. It is infinite if the fit excluded no row."""
        return self.radius if self.n_outliers and self.radius is not None else np.inf

    @property
    def labels_location(self) -> Location | None:
        """The Zarr array that holds `labels`, unless they are in memory."""
        if self.labels is not None and isinstance(self.labels.array, ChunkedArray):
            return self.labels.array.path
        return None

    def list_locations(self) -> list[LocationLike]:
        """Return the files that this model still reads, which no output may overlap."""
        return [location for location in (self.labels_location, self.directory) if location is not None]


def as_fitted_model(value: Any) -> FittedModel | None:
    """Return the current state of a `FittedModel` or a fitted estimator of this package, and None for other values."""
    if isinstance(value, FittedModel):
        return value
    if hasattr(value, "to_fitted_model") and hasattr(value, "cluster_centers_"):
        return value.to_fitted_model()
    return None
