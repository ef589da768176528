"""The scikit-learn adapter `LearningAugmentedKMeans`."""

from typing import Any

from lakm_scale.algorithms.common.dataset_search import DEFAULT_TARGET_RECALL
from lakm_scale.estimators.base import BaseClusterer, export_from_package
from lakm_scale.pipeline.job_options import PathLike
from lakm_scale.pipeline.parameters import DEFAULT_TOL, KMeansParameters


@export_from_package
class LearningAugmentedKMeans(BaseClusterer):
    """k-means from a noisy predicted cluster for each row, in a few passes over data of any size.

    Its labels are clusters, even if the predictions are classes. To repair class labels, use `correct_labels`.

    Parameters
    ----------
    n_clusters : int, optional
        By default the number of distinct labels, or of `init` centers, or else 8.
    method : str, default "auto"
        "auto", or the name of one algorithm; `docs/methods.md` lists them.
    alpha : "auto", float or list of floats in [0, 1), default "auto"
        The fraction of wrong predictions, or candidates for it. The candidate with the lowest cost is selected.
    refine : "auto" or bool, default "auto"
        Whether Lloyd iterations follow the method. "auto" means True for `method="auto"` only.
    metric : {"auto", "euclidean", "cosine"}, default "auto"
        "auto" is the metric of the model given as `init`, and otherwise "euclidean". With "cosine", rows and centers
        are normalized to length 1, and the cost is the sum of 1 - cosine.
    init : float array of shape (n_clusters, n_features), fitted estimator or path, optional
        Initial centers. A refined fit never has a higher cost, and a cluster without predictions starts from its own.
        That bound does not hold with `target_cluster_size`, `max_cluster_size` or `max_changed_fraction`.
        A model also supplies its classes, which are matched to the labels by value; each new label adds a cluster.
    tol : float in [0, 1], default 0.003
        Refinement runs another pass only if that is certain to save more than this fraction of the cost.
    eps : float in [0.001, 1], optional
        The method's approximation parameter. This and the next two default to the method's own values.
    n_candidates : int, optional
        The number of candidate centers that the method draws for each cluster.
    sample_size : int, optional
        The number of rows of each cluster on which the candidates are scored.
    assignment : {"exact", "approximate"}, default "exact"
        How `fit`, `predict`, `score` and `find_nearest_centers` find each row's centers. With thousands of clusters
        "approximate" is many times faster; where it would not be, the search is exact anyway.
    target_recall : float in [0.1, 1], default 0.97
        The fraction of approximate labels that must equal the exact ones. Each call calibrates on a sample of its rows.
    target_cluster_size : int, optional
        Replaces `n_clusters` with the fewest clusters of at most this mean size. With `init` the fit is a refresh: it
        adds clusters up to that count, splits oversized ones and merges starved ones, and the others keep their labels.
    max_cluster_size : int, optional
        A hard limit on the rows of each cluster in `labels_`. `report_["sizes"]["displaced_rows"]` counts the rows that
        it keeps from their nearest center. `predict` returns the nearest center, whatever its size.
    max_changed_fraction : float in [0, 1], optional
        A hard limit on the fraction of the predicted rows that get another label. The changes that save most are kept.
    compute_labels : bool, default True
        With False, find only the centers: `labels_` and `inertia_` are absent.
    unlabeled : "auto", None or a label, default "auto"
        The label that means no prediction. "auto" means -1, but is an error if the labels are exactly -1 and 1.
    standardize : "auto" or bool, default "auto"
        Whether to scale each feature to mean 0 and variance 1, in the fit and in every use of the model. `init` and
        `cluster_centers_` stay in the units of the input; costs and distances do not. "auto" means False, unless
        `init` is a standardized model.
    on_nonfinite : {"raise", "skip", "impute"}, default "raise"
        What to do with a row that has NaN or infinity or, under "cosine", is all zero. Skipped rows are labeled -1.
        "impute" replaces NaN and infinity with the feature's mean in the fit, and skips a row without a direction.
    memory_limit : int (bytes) or str, optional
        The limit on working memory, such as "500MB". It changes the result only by rounding.
    scratch_dir : path, optional
        The directory for temporary files. All workers of a cluster must have access to it.
    client : distributed.Client or str, optional
        Run passes on this Dask cluster, or on the one at this address, instead of on threads.
    n_jobs : int, optional
        The number of threads; by default one for each core.
    progress : bool or callable, default True
        Whether to show a progress bar on a terminal, or a function that receives each `Progress` event.
    random_state : int or NumPy generator, optional
        The same seed gives the same result on any number of threads or workers.

    Attributes
    ----------
    cluster_centers_ : float64 ndarray of shape (n_clusters, n_features)
    classes_ : ndarray of shape (n_clusters,)
        The label of each center.
    labels_ : NumPy array, Dask array or Dask Series of shape (n_samples,)
        The label of each row's nearest center, in input order.
    inertia_ : float
        The exact cost of `labels_` at `cluster_centers_`, over all rows.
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

    _parameter_class = KMeansParameters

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
        assignment: str = "exact",
        target_recall: float = DEFAULT_TARGET_RECALL,
        target_cluster_size: int | None = None,
        max_cluster_size: int | None = None,
        max_changed_fraction: float | None = None,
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
        self.assignment = assignment
        self.target_recall = target_recall
        self.target_cluster_size = target_cluster_size
        self.max_cluster_size = max_cluster_size
        self.max_changed_fraction = max_changed_fraction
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
