"""Work limits of the row swap search: the `row_swaps` section of `SearchBudget`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RowSwapBudget:
    """Limits of `run_row_swap_search`. Each round draws rows, ranks them, and tries the best as centers."""

    max_rounds: int = 12  # bounds the time where small gains never stop
    max_stalled_rounds: int = 2  # consecutive rounds that gain at most `tol`; a single one may be an unlucky draw
    drawn_rows: int = 128  # per round; ranking them costs as much as an assignment to this many centers
    max_far_rings: int = 64  # the highest-cost rings each add one drawn row, so that no scale of cost is missed
    min_ranked_candidates: int = 4  # tried per round; each costs one distance per row
    centers_per_extra_candidate: int = 8  # more centers have more misplaced ones
    max_consecutive_failures: int = 6  # after these, lower-ranked candidates are unlikely to succeed
    unranked_candidates: int = 2  # tried as drawn, since ranking ignores a row's benefit to itself
