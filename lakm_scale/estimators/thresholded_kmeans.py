"""The scikit-learn adapter `ThresholdedKMeans`."""

from typing import Any

from lakm_scale.estimators.base import BaseClusterer, export_from_package
from lakm_scale.pipeline.job_options import PathLike
from lakm_scale.pipeline.parameters import (
    DEFAULT_N_CLUSTERS,
    DEFAULT_OUTLIER_FRACTION,
    DEFAULT_TOL,
    ThresholdedKMeansParameters,
)


@export_from_package
class ThresholdedKMeans(BaseClusterer):
    """k-means that excludes the rows farthest from its centers.

    Parameters
    ----------
    n_clusters : int, default 8
    n_outliers : int or float, default 0.01
        The number of rows to exclude or, as a float below 1, their fraction.
    extra_centers : int or float, default 0
        Additional centers, for the bi-criteria guarantee: a count or, as a float c, `ceil(c * n_clusters)`.
    tol : float in [0, 1], default 0.003
        Run another pass only if a Lloyd iteration would save more than this fraction of the cost.
    standardize, on_nonfinite, memory_limit, scratch_dir, client, n_jobs, progress, random_state
        As for `LearningAugmentedKMeans`.

    Attributes
    ----------
    cluster_centers_ : float64 ndarray of shape (n_centers, n_features)
        n_centers is `n_clusters` plus the extra centers.
    classes_ : int ndarray of shape (n_centers,)
        0 to n_centers - 1.
    labels_ : NumPy array, Dask array or Dask Series of shape (n_samples,)
        The index of each row's nearest center, or -1 for an outlier. Among equally far rows, the first are outliers.
    inertia_ : float
        The exact sum of squared distances, without the outliers. `score` returns the negative of this cost.
    radius_ : float
        The largest distance of a row that is not an outlier. If the fit had outliers, `predict` labels farther rows -1.
    n_outliers_ : int
        The number of rows that were excluded.
    report_ : Report
        A JSON-serializable dictionary that describes the fit.
    n_iter_ : int
        The number of passes that labeled every row. The training that precedes them is not counted.
    n_features_in_ : int
    feature_names_in_ : object ndarray of shape (n_features,)
        Present if `X` was a file or store with a header, or a data frame whose column names are all strings.
    """

    _parameter_class = ThresholdedKMeansParameters

    def __init__(
        self,
        n_clusters: int = DEFAULT_N_CLUSTERS,
        *,
        n_outliers: int | float = DEFAULT_OUTLIER_FRACTION,
        extra_centers: int | float = 0,
        tol: float = DEFAULT_TOL,
        standardize: bool | str = "auto",
        on_nonfinite: str = "raise",
        memory_limit: int | str | None = None,
        scratch_dir: PathLike | None = None,
        client: Any = None,
        n_jobs: int | None = None,
        progress: Any = True,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_outliers = n_outliers
        self.extra_centers = extra_centers
        self.tol = tol
        self.standardize = standardize
        self.on_nonfinite = on_nonfinite
        self.memory_limit = memory_limit
        self.scratch_dir = scratch_dir
        self.client = client
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state
