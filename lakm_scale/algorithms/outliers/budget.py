"""Work limits of the methods with outliers: the `outliers` section of `SearchBudget`."""

from dataclasses import dataclass

from lakm_scale.limits import MIB


@dataclass(frozen=True, kw_only=True)
class OutlierBudget:
    """A `*_pass_fraction` is an argument of `FitProblem.get_row_visit_budget`."""

    # The search sample, on which centers are seeded and swapped.
    search_rows: int = 2**14  # seeding is repeated at many thresholds, so it must be cheap
    min_search_rows_per_center: int = 16  # raises search_rows, so that every cluster has rows

    # Seeding.
    seeding_pass_fraction: float = 0.005  # keeps seeding negligible next to the labeling pass
    expected_thresholds: int = 16  # tried by a typical search; they divide that fraction
    max_thresholds: int = 64  # each halves the last, so these span 19 orders of magnitude
    max_threshold_ratio: int = 64  # the search ends this factor below the threshold of the best objective value
    min_repeats: int = 2  # seedings per threshold; one succeeds only with constant probability
    max_repeats: int = 4  # swaps repair what more seedings would
    fixed_threshold_repeat_factor: int = 4  # without a search over thresholds, the budget allows more repeats

    # Refinement in memory.
    refinement_pass_fraction: float = 0.02  # keeps trimmed Lloyd steps negligible next to the labeling pass
    max_trimming_rounds: int = 30  # bounds the time where small gains never stop
    steps_per_trimming_round: int = 4  # Lloyd steps; the outliers change more slowly than the centers
    merge_split_rows: int = 2**15  # a merge-split search is too slow on more rows than this
    merge_split_rows_per_center: int = 24  # raises merge_split_rows, so that the search sample always qualifies
    max_recentering_steps: int = 8  # of k-center; the radius rarely decreases for longer

    # Passes.
    max_passes: int = 5  # the first reveals missed clusters, and the second usually confirms their centers
    coreset_bytes: int = 8 * MIB  # the far rows in the result of each task, within the next limits
    min_coreset_rows: int = 256  # keeps several rows per ring when rows are wide
    max_coreset_rows: int = 2**13  # bounds the time of the swap search when rows are narrow
    coreset_rows_per_center: int = 8  # raises max_coreset_rows, since more centers can miss more clusters
    coreset_drawn_rows: int = 1024  # per round of swaps; most far rows are outliers, so few draws are useful
