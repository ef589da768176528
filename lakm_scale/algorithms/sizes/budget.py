"""Tuning constants of size limits and of a refresh."""

from dataclasses import dataclass

from lakm_scale.limits import MIB


@dataclass(frozen=True, kw_only=True)
class SizeBudget:
    """The effort of balancing and of labeling under limits."""

    # Training aims at this fraction of `max_cluster_size`, since it sees a sample and its labels are approximate.
    limit_fraction: float = 0.95
    # A cluster is split from this multiple of the mean size at least: the halves of a smaller one would be starved.
    min_split_ratio: float = 1.3
    # Without `max_cluster_size`, a refresh splits clusters from this multiple of the mean size.
    default_split_ratio: float = 2.0
    # A refresh considers merging each cluster below this multiple of the mean size.
    starved_ratio: float = 0.2
    # A row over the limit counts as this multiple of the cost of moving it, so that moving a center is preferred.
    excess_cost_factor: float = 4.0
    # The fraction of the estimated correction by which an iteration changes each penalty; neighbors change theirs too.
    penalty_step: float = 0.7
    # A penalty keeps this fraction in each iteration, or else sizes oscillate, until it is this fraction of the margin.
    min_retained_penalty: float = 0.7
    negligible_penalty: float = 0.02
    # Labeling uses the penalties if this fraction of the clusters has one, since rows must then move along chains.
    min_penalized_fraction: float = 0.4
    # Iterations of a complete balancing and of a partial refresh, and how many of the last ones have no swaps.
    max_iterations: int = 12
    max_refresh_iterations: int = 4
    final_iterations: int = 2
    # Training rows for each cluster, of all clusters together at least, and of a small cluster at least.
    rows_per_cluster: int = 512
    min_training_rows: int = 2**17
    min_cluster_rows: int = 32
    # A refresh retrains a cluster if this fraction of its rows is new.
    min_new_fraction: float = 0.15
    # A refresh starts from the predictions if this fraction of a sample is predicted its nearest center in `init`.
    min_agreement: float = 0.8
    # The rows of that sample, which also calibrates the clusters that approximate labeling skips, and its size limit.
    sample_rows: int = 4096
    sample_bytes: int = 16 * MIB
    # Merges may use this fraction of `max_changed_fraction`; splits need the rest.
    merge_change_fraction: float = 0.5
    # The recall of a search whose labels only start the training.
    training_recall: float = 0.9
    # The nearest centers that are compared with penalties, and those that are stored for a row of an oversized cluster.
    n_penalized_candidates: int = 8
    n_alternatives: int = 4
    # A selection counts keys in at most this many bins, until so few remain that the client can sort them.
    max_histogram_bins: int = 2**16
    max_collected_keys: int = 2**17
