"""Refuse limits that cannot be met, with the value that would meet them."""

import math

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.changes import count_excess_rows, get_change_limit
from lakm_scale.algorithms.sizes.search import get_predicted_sizes
from lakm_scale.errors import InputError

_ADVISED_FRACTION_SCALE = 10_000  # an advised fraction is rounded up to four decimals


def check_size_parameters(problem: FitProblem, is_refresh: bool) -> None:
    """Raise `InputError` for a parameter that this method or these predictions cannot honor."""
    config = problem.config
    dataset = problem.dataset
    if config.target_cluster_size is not None and config.init is not None and not is_refresh:
        raise InputError(
            "target_cluster_size with init splits and merges clusters, which needs the default method. Omit "
            "method, refine, alpha, eps, n_candidates and sample_size, or omit target_cluster_size."
        )
    if config.max_changed_fraction is None:
        return
    if not dataset.group_counts[:-1].any():
        raise InputError(
            f"max_changed_fraction limits changes to the predicted labels, and {dataset.name} has none. "
            "Pass y (--labels), such as the earlier model, or omit max_changed_fraction."
        )
    if dataset.n_groups != problem.n_clusters:
        raise InputError(
            f"max_changed_fraction needs a cluster for each of the {dataset.n_groups:,} predicted labels, but there "
            f"are {problem.n_clusters:,} clusters. Omit n_clusters and target_cluster_size, or max_changed_fraction."
        )


def check_row_counts(problem: FitProblem) -> None:
    """Raise `InputError` if no labeling of the valid rows meets `max_cluster_size` and `max_changed_fraction`."""
    limit = problem.config.max_cluster_size
    if limit is None:
        return
    n_rows = round(problem.dataset.group_counts.sum())
    if limit * problem.n_clusters < n_rows:
        has_init = problem.config.init is not None
        more_clusters = (
            f"add clusters with target_cluster_size={limit}"
            if has_init
            else f"n_clusters to at least {-(-n_rows // limit)}"
        )
        raise InputError(
            f"{problem.n_clusters:,} clusters of max_cluster_size={limit} cannot hold the {n_rows:,} rows of "
            f"{problem.dataset.name}. Raise max_cluster_size to at least {-(-n_rows // problem.n_clusters)}, or "
            f"{more_clusters}."
        )
    predicted_sizes = get_predicted_sizes(problem)
    excess_count = count_excess_rows(problem, predicted_sizes)
    if excess_count > get_change_limit(problem):
        fraction = math.ceil(_ADVISED_FRACTION_SCALE * excess_count / predicted_sizes.sum()) / _ADVISED_FRACTION_SCALE
        raise InputError(
            f"max_cluster_size={limit} requires moving {excess_count:,} predicted rows, but "
            f"max_changed_fraction={problem.config.max_changed_fraction:g} allows {get_change_limit(problem):,}. "
            f"Raise max_changed_fraction to at least {fraction:g}, or max_cluster_size to {predicted_sizes.max()}."
        )
