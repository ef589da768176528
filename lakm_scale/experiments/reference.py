"""The clustering that experiments treat as optimal: k-means++, then Lloyd steps to convergence."""

from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.common.assignment import AssignmentRequest, assign_dataset
from lakm_scale.algorithms.common.seeding import seed_kmeans_plus_plus
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.problem import FitProblem, ensure_sample
from lakm_scale.algorithms.refinement.lloyd import run_lloyd_steps
from lakm_scale.dataset.label_output import LabelOutput, open_label_output, to_user_labels
from lakm_scale.errors import InputError
from lakm_scale.pipeline import validation
from lakm_scale.pipeline.initial_centers import check_centers
from lakm_scale.pipeline.inputs import open_unlabeled_dataset
from lakm_scale.pipeline.job_options import PathLike, split_options
from lakm_scale.store.path_overlap import check_no_overlap

_TOL = 1e-5  # fraction of the cost; far below the differences that experiments measure
_MAX_STEPS = 300  # on the sample, and again over the dataset; scikit-learn's default


class Reference(NamedTuple):
    """A reference clustering.

    Attributes
    ----------
    centers : float64 array of shape (n_clusters, n_features)
    labels : integer array of shape (n_samples,)
        A NumPy array for an input in memory, otherwise a Dask array.
    cost : float
        The sum of squared distances to the nearest center.
    """

    centers: np.ndarray
    labels: Any
    cost: float


def reference_clustering(
    X: Any,
    n_clusters: int | None = None,
    *,
    centers: Any = None,
    converge: bool = True,
    random_state: Any = None,
    labels_out: PathLike | None = None,
    **options: Any,
) -> Reference:
    """Seed and converge on a sample, then run Lloyd steps on all rows until one gains under 0.001% of the cost.

    Parameters
    ----------
    X : array of shape (n_samples, n_features), path or store
        Any input of `LearningAugmentedKMeans.fit`. Its labels are ignored.
    n_clusters : int, optional
        Pass either this or `centers`.
    centers : array of shape (n_clusters, n_features) or path, optional
        If given, the rows are only labeled and their cost is computed.
    converge : bool
        If False, the k-means++ seeds are the centers.
    random_state : int, Generator or RandomState, optional
    labels_out : path, optional
        Where to write the labels, as a Zarr array.
    **options
        `client`, `memory_limit`, `n_jobs`, `on_nonfinite`, `progress`, `scratch_dir`, and options for reading a file.

    Returns
    -------
    Reference
    """
    n_clusters = validation.check_count("n_clusters", n_clusters)
    if (n_clusters is None) == (centers is None):
        raise InputError("Give either n_clusters (-k), to find a reference clustering, or its centers (--centers).")
    job, read_options = split_options(options)
    check_no_overlap([labels_out], [X, centers], read_options.storage_options)
    rng = validation.make_rng(random_state)
    max_passes = _MAX_STEPS if converge and centers is None else 1
    with (
        open_unlabeled_dataset(X, job=job, read_options=read_options) as (context, opened_input, dataset),
        context.profile_phase("reference"),
    ):
        centers = check_centers(centers, opened_input.n_features, opened_input.storage_options)
        n_clusters = n_clusters or len(centers)
        row_count = dataset.group_counts.sum()
        if n_clusters > row_count:
            raise InputError(f"{dataset.name} has {row_count:,.0f} rows, too few for {n_clusters:,} clusters.")
        problem = FitProblem(context, dataset, FitConfig(n_clusters, tol=_TOL), rng)
        with open_label_output(context, opened_input, np.arange(n_clusters), labels_out, overwrite=False) as output:
            if centers is None:
                centers = _fit_sample(ensure_sample(problem), converge)
            centers, cost = _run_lloyd_passes(problem, centers, output, max_passes)
    return Reference(centers, to_user_labels(output.labels), cost)


def _fit_sample(problem: FitProblem, converge: bool) -> np.ndarray:
    rows = WeightedRows.from_sample(problem.sample)
    centers = seed_kmeans_plus_plus(problem, rows, problem.n_clusters, problem.rng)
    if converge:
        centers, _ = run_lloyd_steps(problem, rows, centers, _MAX_STEPS)
    return centers


def _run_lloyd_passes(
    problem: FitProblem, centers: np.ndarray, output: LabelOutput, max_passes: int
) -> tuple[np.ndarray, float]:
    """Return the centers of the last pass, whose labels are in `output`, and their cost."""
    next_centers = centers
    for _ in range(max_passes):
        centers = next_centers
        label_writer = output.create_writer()
        totals = assign_dataset(problem.context, problem.dataset, centers, AssignmentRequest(label_writer)).totals
        output.select_writer(label_writer)
        next_centers, gain = problem.apply_lloyd_step(centers, totals)
        if gain <= _TOL * totals.cost:
            break
    return centers, totals.cost
