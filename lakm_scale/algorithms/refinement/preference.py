"""Among solutions within `tol` of the lowest cost, prefer the one that keeps the most predictions.

Data without separated clusters has many local minima of almost equal cost, whose labels differ on many rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from lakm_scale.algorithms.common.label_matching import compute_overlaps, get_matching_sample
from lakm_scale.algorithms.common.model_selection import compare_costs, record_candidates
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows, sum_by_cluster
from lakm_scale.algorithms.problem import FitProblem

# Of the names of finalists that have converged on the sample.
REFINED_SUFFIX = ", refined"
CONSENSUS_SUFFIX = ", consensus"


class PredictionAgreement(NamedTuple):
    """How a set of centers matches the predictions."""

    fraction: float  # of the predicted rows' weight that is assigned to the matched center
    center_of_group: np.ndarray  # (n_groups + 1,) the center matched with each predicted cluster, or -1


class Finalist(NamedTuple):
    """A candidate for the final selection."""

    name: str  # "<initialization>, <last stage>"
    centers: np.ndarray  # (n_clusters, n_features) float64
    agreement: PredictionAgreement

    @property
    def initialization_name(self) -> str:
        return self.name.partition(",")[0]

    @classmethod
    def measure(cls, problem: FitProblem, name: str, centers: np.ndarray) -> Self:
        return cls(name, centers, measure_agreement(problem, centers))


def measure_agreement(problem: FitProblem, centers: np.ndarray) -> PredictionAgreement:
    """Estimate on the sample how well (n_clusters, n_features) `centers` agree with the predictions.

    Each center proposes its largest overlap with a predicted cluster, and each cluster accepts its largest proposal.

    The fraction is 0 if there are no predictions, if there are more predicted clusters than centers, or if it is
    within `chance_margin` of chance. Uninformative predictions therefore never justify a higher cost.
    """
    n_clusters = problem.n_clusters
    sample = get_matching_sample(problem)
    center_of_group = np.full(sample.n_groups + 1, -1)
    is_predicted = sample.groups < sample.n_groups
    if sample.n_groups > n_clusters or not is_predicted.any():
        return PredictionAgreement(0.0, center_of_group)
    groups = sample.groups[is_predicted]
    weights = sample.sampling_weights[is_predicted] / sample.sampling_weights[is_predicted].sum()
    labels = assign_rows(problem, sample.points, centers).labels[is_predicted]
    pair_groups, pair_labels, overlaps = compute_overlaps(groups, labels, weights, n_clusters)
    order = np.argsort(-overlaps, kind="stable")
    largest_of_center = np.sort(np.unique(pair_labels[order], return_index=True)[1])
    proposals = order[largest_of_center]
    matched = proposals[np.unique(pair_groups[proposals], return_index=True)[1]]
    center_of_group[pair_groups[matched]] = pair_labels[matched]
    fraction = float(overlaps[matched].sum())
    chance = np.bincount(groups, weights)[pair_groups[matched]] @ np.bincount(labels, weights)[pair_labels[matched]]
    is_informative = fraction - chance > problem.budget.selection.chance_margin * (1 - chance)
    return PredictionAgreement(fraction if is_informative else 0.0, center_of_group)


def run_consensus_steps(problem: FitProblem, finalist: Finalist, n_steps: int) -> np.ndarray:
    """Run Lloyd steps on the sample that exclude each row whose prediction contradicts its nearest center.

    Wrong predictions are excluded, and so are the rows that a center took from a neighbor by drifting. The centers
    therefore move toward the clustering that the predictions came from. A center with no match keeps all its rows.
    """
    sample = problem.sample
    centers, center_of_group = _relocate_unmatched_centers(problem, finalist)
    expected = center_of_group[sample.groups]
    is_unpredicted = sample.groups == sample.n_groups
    is_unmatched = ~np.isin(np.arange(len(centers)), center_of_group)
    for _ in range(n_steps):
        labels = assign_rows(problem, sample.points, centers).labels
        is_kept = (labels == expected) | is_unpredicted | is_unmatched[labels]
        padded = np.concatenate([centers, centers[:1]])  # the extra cluster takes the excluded rows
        padded_labels = np.where(is_kept, labels, np.int32(len(centers)))
        totals = sum_by_cluster(WeightedRows.from_sample(sample), padded_labels, padded)
        centers = problem.project_centers(totals.compute_means(padded)[:-1])
    return centers


def _relocate_unmatched_centers(problem: FitProblem, finalist: Finalist) -> tuple[np.ndarray, np.ndarray]:
    """Give each unmatched predicted cluster an unmatched center. Returns the centers and the new `center_of_group`.

    The rows of such a cluster are mostly wrong predictions, spread over many centers. Its correct rows lie where it
    has the largest fraction of a center's rows, so the center moves to its mean there.
    """
    sample = get_matching_sample(problem)
    centers = finalist.centers.copy()
    center_of_group = finalist.agreement.center_of_group.copy()
    group_weights = np.bincount(sample.groups, sample.sampling_weights, sample.n_groups + 1)
    unmatched_groups = np.flatnonzero((center_of_group[:-1] < 0) & (group_weights[:-1] > 0))
    if not len(unmatched_groups):
        return centers, center_of_group
    labels = assign_rows(problem, sample.points, centers).labels
    row_fractions = sample.sampling_weights / np.bincount(labels, sample.sampling_weights)[labels]
    unmatched_centers = np.setdiff1d(np.arange(len(centers)), center_of_group)
    for group, center in zip(unmatched_groups, unmatched_centers, strict=False):
        rows = np.flatnonzero(sample.groups == group)
        rows = rows[labels[rows] == np.bincount(labels[rows], row_fractions[rows]).argmax()]
        centers[center] = np.average(sample.points[rows], axis=0, weights=sample.sampling_weights[rows])
        center_of_group[group] = center
    return problem.project_centers(centers), center_of_group


def select_finalist(problem: FitProblem, finalists: Sequence[Finalist]) -> Finalist:
    """Return the finalist of highest agreement among those within `tol` of the lowest cost; on ties, of lowest cost."""
    agreements = np.array([finalist.agreement.fraction for finalist in finalists])
    remaining = np.arange(len(finalists))
    is_first_round = True
    while True:
        # A solution is within `tol` of all the others exactly if it has the lowest cost after this discount.
        is_preferred = agreements[remaining] == agreements[remaining].max()
        multipliers = np.where(is_preferred, 1 / (1 + problem.config.tol), 1.0)
        centers = [finalists[index].centers for index in remaining.tolist()]
        comparison = compare_costs(problem, centers.__getitem__, multipliers)
        best_index = comparison.best_index
        if is_first_round:
            record_candidates(problem, [finalist.name for finalist in finalists], comparison)
        if is_preferred[best_index] or np.count_nonzero(~is_preferred) == 1:
            return finalists[int(remaining[best_index])]
        remaining = remaining[~is_preferred]
        is_first_round = False
