"""Work limits of the k-median methods: the `medians` section of `SearchBudget`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MedianBudget:
    """A `*_pass_fraction` is an argument of `FitProblem.get_row_visit_budget`. Steps are Lloyd steps with medians."""

    # Medians.
    initial_rows_per_group: int = 63  # for a starting point that outliers cannot move far; odd, so that it is a value
    max_weiszfeld_steps: int = 500  # in memory; convergence is linear, and usually takes tens of steps
    max_weiszfeld_passes: int = 30  # over the dataset; they start from the sample's median, so few are required

    # The search of method="auto".
    repair_steps: int = 3  # before and after swaps; enough to rank initializations
    finalist_steps: int = 2  # enough to adapt all finalists to the same rows
    finalist_sample_factor: int = 8  # those rows, as a multiple of the search sample
    annealing_pass_fraction: float = 0.02  # keeps annealing negligible next to the labeling pass
    max_annealing_epochs: int = 8  # visits of each sampled row; more only fit the sample's noise
    cost_quantile_rows: int = 2**14  # enough to estimate the cost above which a row is an outlier

    # Refinement on the sample.
    min_full_sample_steps: int = 20  # if the work budget allows fewer, steps on a prefix of the sample come first
    min_rows_per_center_for_prefix: int = 1024  # a prefix of a smaller sample has too few rows for each center
    prefix_divisor: int = 6  # sample rows / prefix rows

    # Refinement in passes.
    step_size_rows: int = 2**12  # enough to estimate the spread of each coordinate
    deviation_quantile_rows: int = 2**10  # enough to estimate the deviation above which a value is an outlier
    relocation_rows: int = 2**13  # near rows of the coreset on which swaps are searched; it is repeated every pass
    min_rows_per_center: int = 16  # raises step_size_rows and relocation_rows, so that every cluster has rows
    min_relocation_steps: int = 2  # on the full sample; one step would evaluate only the swapped centers
    max_relocation_steps: int = 20  # the gain is known well enough by then
