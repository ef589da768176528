"""The scikit-learn adapter `LearningAugmentedKMedian`."""

from typing import Any

from lakm_scale.estimators.base import BaseClusterer, export_from_package
from lakm_scale.pipeline.job_options import PathLike
from lakm_scale.pipeline.parameters import DEFAULT_TOL, KMedianParameters


@export_from_package
class LearningAugmentedKMedian(BaseClusterer):
    """k-median from a noisy predicted cluster for each row: the cost is the sum of distances, not of their squares.

    Parameters
    ----------
    method : {"auto", "fast-sampling", "nguyen", "ergun"}, default "auto"
        `docs/methods.md` describes them.
    metric : {"auto", "euclidean", "manhattan"}, default "auto"
        Centers are geometric medians under "euclidean", and coordinate-wise medians under "manhattan". "auto" is the
        metric of the model given as `init`, and otherwise "euclidean". `transform` returns distances in this metric.
    n_clusters, alpha, refine, init, tol, eps, n_candidates, sample_size, compute_labels, unlabeled
        As for `LearningAugmentedKMeans`.
    standardize, on_nonfinite, memory_limit, scratch_dir, client, n_jobs, progress, random_state
        As for `LearningAugmentedKMeans`.

    Attributes
    ----------
    cluster_centers_ : float64 ndarray of shape (n_clusters, n_features)
    classes_ : ndarray of shape (n_clusters,)
        The label of each center.
    labels_ : NumPy array, Dask array or Dask Series of shape (n_samples,)
        The label of each row's nearest center, in input order.
    inertia_ : float
        The exact sum of distances under `metric_`, over all rows.
    alpha_ : float or None
        The selected candidate for `alpha`.
    metric_ : str
        The metric in use.
    report_ : Report
        A JSON-serializable dictionary that describes the fit.
    n_iter_ : int
        The number of passes that labeled every row. The training that precedes them is not counted.
    n_features_in_ : int
    feature_names_in_ : object ndarray of shape (n_features,)
        Present if `X` was a file or store with a header, or a data frame whose column names are all strings.
    """

    _parameter_class = KMedianParameters

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        method: str = "auto",
        alpha: Any = "auto",
        refine: bool | str = "auto",
        metric: str = "auto",
        init: Any = None,
        tol: float = DEFAULT_TOL,
        eps: float | None = None,
        n_candidates: int | None = None,
        sample_size: int | None = None,
        compute_labels: bool = True,
        unlabeled: Any = "auto",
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
        self.method = method
        self.alpha = alpha
        self.refine = refine
        self.metric = metric
        self.init = init
        self.tol = tol
        self.eps = eps
        self.n_candidates = n_candidates
        self.sample_size = sample_size
        self.compute_labels = compute_labels
        self.unlabeled = unlabeled
        self.standardize = standardize
        self.on_nonfinite = on_nonfinite
        self.memory_limit = memory_limit
        self.scratch_dir = scratch_dir
        self.client = client
        self.n_jobs = n_jobs
        self.progress = progress
        self.random_state = random_state
