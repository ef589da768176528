"""Limits on the rows, steps and passes that a fit spends on its search.

Every value depends on the data alone, never on the memory limit or the thread count, so results do not either.
A *row visit* is the comparison of one row with all centers; a full pass is `n_rows` row visits. The *sample
tolerance* is `FitProblem.sample_tolerance`. Constants of a single paper's method are in that method's module.
"""

from dataclasses import dataclass, field

from lakm_scale.algorithms.kmedian.budget import MedianBudget
from lakm_scale.algorithms.large_k.budget import LargeKBudget
from lakm_scale.algorithms.outliers.budget import OutlierBudget
from lakm_scale.algorithms.refinement.row_swap_budget import RowSwapBudget
from lakm_scale.algorithms.sizes.budget import SizeBudget
from lakm_scale.limits import MIB


@dataclass(frozen=True, kw_only=True)
class WorkBudget:
    """Thresholds on amounts of computation."""

    # Multiplications that any stage may spend, however small the input: a fraction of a second.
    free_multiplications: int = 2**32
    # Multiplications at or below which a task costs more to schedule than to run inline.
    min_task_multiplications: int = 2**22
    # Values processed below which scoring one pivot candidate is not worth a task.
    min_pivot_task_values: int = 2**20
    # Fraction of a full pass for each stage of steps on the sample, so that the passes dominate the run time.
    sample_stage_fraction: float = 0.01
    # Fraction of the cost. Work on the sample is cheap, so a larger `tol` does not reduce it.
    max_sample_tolerance: float = 1e-3
    # Bytes of candidate centers that are cached between rounds of model selection, to avoid recomputing them.
    center_cache_bytes: int = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class SamplingBudget:
    """The size of the shared sample, and of the prefixes that stages take from it."""

    # Rows for each cluster. A mean of m rows costs about 1 / m more than the exact mean.
    rows_per_cluster: int = 4096
    # On large inputs one row in this many is sampled, so that the bracket of a quantile search fits in memory.
    rows_per_sampled_row: int = 128
    # The size limit is 1 MiB for this many clusters, clipped to the next two values: it must fit small machines,
    # but thousands of clusters need more rows than the lower value holds.
    clusters_per_mib: int = 3
    min_byte_limit: int = 64 * MIB
    max_byte_limit: int = 256 * MIB
    # Rows for each cluster that override the size limit: fewer cannot locate a center.
    min_rows_per_cluster: int = 4
    # Each predicted cluster gets at least the mean row count divided by this, so that small ones are represented.
    min_group_rows_divisor: int = 8
    # Rows of each predicted cluster on which pivots are scored, unless `sample_size` is given. It bounds the cost.
    scoring_rows_per_group: int = 2048
    # Rows for each cluster that measure overlaps with the predictions, and the minimum in total.
    matching_rows_per_cluster: int = 64
    min_matching_rows: int = 2**14
    # Minimum rows searched for members of a class without predictions. Missing a class freezes its center.
    min_presence_rows: int = 2**16


@dataclass(frozen=True, kw_only=True)
class SelectionBudget:
    """The comparison of candidate centers on a growing prefix of the sample."""

    # Rows of the first round, which eliminates most candidates, and the factor from each round to the next.
    initial_rows: int = 2**14
    growth_factor: int = 4
    # Standard errors by which a candidate must trail the best one to be eliminated with confidence.
    standard_errors: float = 3
    # Fraction of the cost. A candidate that cannot win by more is not worth another round.
    negligible_gain: float = 5e-5
    # Fraction of the way from chance to perfect agreement at which predictions count as informative.
    chance_margin: float = 0.15


@dataclass(frozen=True, kw_only=True)
class SeedingBudget:
    """k-means++ and farthest-point seeding. Each round visits every row, so large k adds centers in batches."""

    # Centers that are chosen one at a time.
    sequential_centers: int = 32
    # Each later round adds the current center count divided by this: the round count is logarithmic in k.
    batch_divisor: int = 8


@dataclass(frozen=True, kw_only=True)
class LloydBudget:
    """Lloyd steps and mini-batch annealing on rows in memory."""

    # Steps in one run; a guard against slow convergence.
    max_steps: int = 100
    # A run ends at a gain of the sample tolerance divided by this, since many small gains add up.
    tolerance_divisor: float = 100
    # Batch rows for each center below which a step scatters the centers, and so starts with momentum.
    stable_rows_per_center: int = 40
    # Weight of earlier batches in the moving average: low at first to explore, high at the end to converge.
    max_initial_momentum: float = 0.7
    final_momentum: float = 0.97


@dataclass(frozen=True, kw_only=True)
class MergeSplitBudget:
    """The merge-and-split local search."""

    # Rounds of swaps; a guard, since each round makes many swaps.
    max_rounds: int = 32
    # Lloyd steps before the first round and after each round. Swaps are evaluated at means, so few are needed.
    initial_steps: int = 3
    steps_per_round: int = 2
    # Visits of each row that a full search takes. If the budget allows fewer, the step count falls in proportion.
    full_search_visits: int = 16
    # Fraction of the cost that a round must gain on the smallest budget, which only a missing cluster does.
    min_budget_round_gain: float = 0.01
    # Fraction of a mean cluster's cost that a swap must gain on sparse rows, where smaller gains are overfitting.
    sparse_swap_gain: float = 0.5
    # Otherwise a swap must gain the sample tolerance divided by this, since many small gains add up.
    tolerance_divisor: float = 10
    # Expected sample rows of a cluster below which the sample can misjudge its weight.
    reliable_cluster_rows: int = 16
    # Fraction of the cost that removing the center of such a cluster must gain, if `tol` is lower: it costs a pass.
    min_reclaim_gain: float = 1e-3


@dataclass(frozen=True, kw_only=True)
class PassBudget:
    """Refinement that reads the dataset."""

    # Assignment passes in one fit; a guard, since passes normally end at `tol`.
    max_passes: int = 20
    # The larger sample aims at a sampling error of the sample tolerance divided by this, so that it is negligible.
    error_divisor: float = 10
    # Its limits, as fractions of a pass's work and of the rows: it must stay much cheaper than a pass.
    work_fraction: float = 0.1
    row_fraction: float = 0.4
    # If the sampling error exceeds `tol` divided by the first value, one full pass would call for a second.
    # The larger sample then aims at `tol` divided by the second value, regardless of those limits.
    second_pass_divisor: float = 2
    single_pass_divisor: float = 3
    # It is skipped unless it has this many times the rows of the sample, and under this fraction of all rows.
    min_growth: float = 2.4
    max_row_fraction: float = 0.5


@dataclass(frozen=True, kw_only=True)
class TopCostBudget:
    """The highest-cost rows that a pass collects to expose clusters without a center."""

    # A small request holds this many values (a few megabytes), within these row counts.
    value_count: int = 2**19
    min_rows: int = 128
    max_rows: int = 1024
    # A large request holds the sample size divided by this. The search has at least 32 rows for each center, so
    # the clusters that it misses hold under 1/32 of the rows. It is limited for each center, to bound memory.
    sample_divisor: int = 32
    max_rows_per_center: int = 128
    # Sample rows from which the cost threshold is estimated.
    threshold_rows: int = 2**13
    # The threshold admits this multiple of the requested rows, to allow for the error of that estimate, within
    # these fractions of all rows: a lower one is beyond the estimate's resolution, and a higher one slows the pass.
    small_oversampling: int = 4
    small_fraction_range: tuple[float, float] = (5e-4, 2e-3)
    large_oversampling: int = 2
    large_fraction_range: tuple[float, float] = (2e-3, 1 / 16)


@dataclass(frozen=True, kw_only=True)
class InitializationBudget:
    """The initializations of `method="auto"`, and the prefix of the sample on which they are repaired."""

    # Rows of that prefix, clipped for each center (enough to locate it, but cheap), and then the minimum in total.
    search_rows: int = 2**14
    search_rows_per_center: tuple[int, int] = (32, 256)
    min_search_rows: int = 2**12
    # Rows for each center that Fast-Filtering gets. Its work for each row does not grow with k, so it can use more.
    filtering_rows_per_center: int = 128
    # Fraction of a full pass for trying values of alpha, and the visits of each row that one value takes.
    alpha_work_fraction: float = 0.25
    visits_per_alpha: int = 5
    # Values of alpha to try. Refinement follows, so a coarse grid is enough.
    min_alphas: int = 3
    max_alphas: int = 8
    # Limit on values of alpha times centers, since every value is evaluated against all centers.
    max_alpha_centers: int = 1024


@dataclass(frozen=True, kw_only=True)
class AutoBudget:
    """The search of `method="auto"` for k-means."""

    # Fraction of a full pass for one annealing run, clipped to these visits of each sample row, and limited for
    # each center: more visits no longer lower the cost.
    run_work_fraction: float = 0.1
    run_visits_per_row: tuple[int, int] = (2, 8)
    max_run_visits_per_center: int = 2**15
    # Fraction of a full pass for all runs together. There is always one; inputs with cheap passes get more.
    total_work_fraction: float = 0.015
    max_runs: int = 6
    # Runs for a sample of at most this many values. Such a fit must be fast, and its repair has used all rows.
    tiny_sample_values: int = 2**17
    max_tiny_runs: int = 2
    # Visits of each sample row for the finalists that follow the predictions. They reduce the annealing budget.
    prediction_finalist_visits: int = 4
    # Rows of a mini-batch, clipped for each center to be noisy but stable; the upper limit is at least the last value.
    batch_rows: int = 2**14
    batch_rows_per_center: tuple[int, int] = (12, 128)
    min_batch_row_limit: int = 2**11
    # Batches of a run from `init`. So few are so large that they are nearly Lloyd steps, which keep the user's minimum.
    init_batches: int = 10
    # Fraction of the cost that an initialization must save to displace one that is closer to the user's own.
    displacement_gain: float = 0.01
    # Solutions are identical if their centers differ by the sample tolerance of a row's cost, divided by this.
    identity_divisor: float = 10
    # Lloyd steps on the sample that replace annealing when all solutions are identical.
    convergence_steps: int = 2
    # Consensus steps, and the factor by which one step may exceed the budget of a stage on the sample.
    max_consensus_steps: int = 3
    max_consensus_overrun: int = 4
    # Fraction of the cost that a round of relocation on the sample must gain: only missing clusters gain so much.
    min_relocation_gain: float = 0.01


@dataclass(frozen=True, kw_only=True)
class SearchBudget:
    """All limits of a fit, by stage. Each `Method` declares its own, and `FitConfig` carries it."""

    work: WorkBudget = WorkBudget()
    sampling: SamplingBudget = SamplingBudget()
    selection: SelectionBudget = SelectionBudget()
    seeding: SeedingBudget = SeedingBudget()
    lloyd: LloydBudget = LloydBudget()
    merge_split: MergeSplitBudget = MergeSplitBudget()
    passes: PassBudget = PassBudget()
    top_cost: TopCostBudget = TopCostBudget()
    initialization: InitializationBudget = InitializationBudget()
    auto: AutoBudget = AutoBudget()
    large_k: LargeKBudget = field(default_factory=LargeKBudget)
    sizes: SizeBudget = field(default_factory=SizeBudget)
    row_swaps: RowSwapBudget = field(default_factory=RowSwapBudget)
    medians: MedianBudget = field(default_factory=MedianBudget)
    outliers: OutlierBudget = field(default_factory=OutlierBudget)
