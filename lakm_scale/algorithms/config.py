"""The validated parameters of a fit."""

from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from lakm_scale.algorithms.budget import SearchBudget
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN, Metric


@dataclass(frozen=True, eq=False)
class FitConfig:
    """The parameters that a method receives. Derive a variant with `copy.replace`.

    Attributes
    ----------
    n_clusters : int
        The number of centers to find.
    tol : float
        The fraction of the cost that a further pass must be able to save.
    refine : bool
        Whether to improve the method's centers by minimizing the cost.
    alpha_grid : float64 array of shape (n_alphas,), optional
        The error rates of the predictions to try, ascending. By default, the method's own.
    eps, n_candidates : optional
        The accuracy parameter and the candidate count of a paper's method. By default, the method's own.
    sample_size : int, optional
        The rows of each predicted cluster on which candidates are scored.
    init : float64 array of shape (n_clusters, n_features), optional
        Earlier centers. A row of NaN is a class that they lack.
    keeps_absent_classes : bool
        Whether the rows of `init` represent classes, so that the center of a class without rows must not move.
    metric : Metric
        The cost of a row at a center.
    is_spherical : bool
        Whether rows are normalized to length 1, so that centers must be too.
    n_outliers : int or float
        The count or the fraction of rows to exclude from the cost.
    radius : float, optional
        The known optimal radius of a k-center problem, as a Euclidean distance.
    target_recall : float, optional
        The fraction of the returned labels that must be exact. By default the search is exact.
    target_cluster_size, max_cluster_size, max_changed_fraction : optional
        The estimator's parameters, which `sizes.method.add_size_limits` makes a method honor.
    budget : SearchBudget
        Limits on the search.
    """

    n_clusters: int
    _: KW_ONLY
    tol: float = 3e-3
    refine: bool = False
    alpha_grid: np.ndarray | None = None
    eps: float | None = None
    n_candidates: int | None = None
    sample_size: int | None = None
    init: np.ndarray | None = None
    keeps_absent_classes: bool = False
    metric: Metric = SQUARED_EUCLIDEAN
    is_spherical: bool = False
    n_outliers: int | float = 0
    radius: float | None = None
    target_recall: float | None = None
    target_cluster_size: int | None = None
    max_cluster_size: int | None = None
    max_changed_fraction: float | None = None
    budget: SearchBudget = field(default_factory=SearchBudget)
