"""Lloyd refinement in three stages: on the sample, on a larger sample, then in full passes that write the labels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.common.assignment import (
    AssignmentRequest,
    AssignmentResult,
    assign_dataset,
    estimate_assignment,
)
from lakm_scale.algorithms.common.label_matching import align_centers_to_labels
from lakm_scale.algorithms.common.top_cost_rows import TopCostRows
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.lloyd import run_lloyd_steps
from lakm_scale.algorithms.refinement.relocation import relocate_centers
from lakm_scale.algorithms.refinement.top_cost_requests import (
    get_large_row_count,
    make_large_top_cost_request,
    make_small_top_cost_request,
)
from lakm_scale.dataset.label_output import LabelOutput
from lakm_scale.dataset.partitions import HashWindow
from lakm_scale.dataset.sampling import compute_stratified_rates, estimate_window_bytes
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.accumulator import Accumulator
from lakm_scale.kernels.accumulators.sums import SumAccumulator
from lakm_scale.kernels.rows.grouping import HASH_RANGE

INIT_NAME = "init"  # of the user's centers among the candidates
_MIN_TOLERANCE = 1e-12  # avoids dividing by tol=0


# (problem, centers, accumulated totals, highest-cost rows) -> (new centers, the cost that they save)
type CenterImprover = Callable[[FitProblem, np.ndarray, Any, TopCostRows | None], tuple[np.ndarray, float]]


class PassSteps(NamedTuple):
    """What an assignment pass accumulates, and how that improves the centers. The defaults are those of k-means."""

    make_accumulator: Callable[[np.ndarray], Accumulator] = SumAccumulator  # takes the centers
    improve_centers: CenterImprover | None = relocate_centers  # may be None if the fit does not refine


def get_sample_step_budget(problem: FitProblem) -> int:
    """Return the number of Lloyd steps on the complete sample that one stage may spend."""
    row_visits = problem.get_row_visit_budget(problem.budget.work.sample_stage_fraction)
    return min(row_visits // len(problem.sample), problem.budget.lloyd.max_steps)


def refine_on_sample(problem: FitProblem, centers: np.ndarray, min_steps: int = 1, min_gain: float = 0.0) -> np.ndarray:
    """Run Lloyd steps on the sample until one saves at most the fraction `min_gain` of the cost.

    The step limit is the larger of the budget and `min_steps`.
    """
    max_steps = max(get_sample_step_budget(problem), min_steps)
    if max_steps:
        centers, _ = run_lloyd_steps(problem, WeightedRows.from_sample(problem.sample), centers, max_steps, min_gain)
    return centers


def get_larger_sample_size(problem: FitProblem, n_sample_rows: int) -> float:
    """Return the rows that bring the sampling error well under `tol`; 0 if the sample or a full pass is as good.

    The sampling error of k means from m rows is about the fraction k / m of the cost.
    """
    budget = problem.budget.passes
    n_rows = problem.dataset.n_rows
    n_clusters = problem.n_clusters
    tol = problem.config.tol
    target_rows = min(
        budget.error_divisor * n_clusters / max(problem.sample_tolerance, _MIN_TOLERANCE),
        problem.get_row_visit_budget(budget.work_fraction),
        budget.row_fraction * n_rows,
    )
    if budget.second_pass_divisor * n_clusters > tol * n_sample_rows:
        target_rows = max(target_rows, budget.single_pass_divisor * n_clusters / max(tol, _MIN_TOLERANCE))
    return target_rows if budget.min_growth * n_sample_rows < target_rows < budget.max_row_fraction * n_rows else 0


def refine_on_larger_sample(problem: FitProblem, centers: np.ndarray) -> np.ndarray:
    """Take one Lloyd step on a streamed sample of `get_larger_sample_size` rows, if that is not 0."""
    n_rows = 0 if problem.sample.is_complete else get_larger_sample_size(problem, len(problem.sample))
    if not n_rows:
        return centers
    min_group_rows = n_rows / (problem.budget.sampling.min_group_rows_divisor * problem.n_clusters)
    rates = compute_stratified_rates(problem.dataset, n_rows, min_group_rows)
    window = HashWindow(int(problem.rng.integers(HASH_RANGE)), rates)
    totals = assign_dataset(problem.context, problem.dataset, centers, AssignmentRequest(), window).totals
    centers, _ = problem.apply_lloyd_step(centers, totals)
    return centers


def estimate_larger_sample_resources(problem: FitProblem) -> Iterator[ResourceEstimate]:
    """Yield the stage of `refine_on_larger_sample`, if it has one."""
    sample = problem.estimate_sample()
    n_rows = 0 if sample.is_complete else get_larger_sample_size(problem, int(sample.expected_rows))
    if n_rows:
        read_bytes = estimate_window_bytes(problem.dataset, n_rows)
        yield estimate_assignment_pass(problem, "refine", AssignmentRequest())._replace(
            passes=0, partial_read_bytes=read_bytes
        )


def assign_and_refine(
    problem: FitProblem,
    centers: np.ndarray,
    output: LabelOutput,
    name: str,
    refine: bool,
    relocates_centers: bool,
    make_accumulator: Callable[[np.ndarray], Accumulator] = SumAccumulator,
    improve_centers: CenterImprover | None = relocate_centers,
) -> tuple[np.ndarray, AssignmentResult]:
    """Label every row. Return the lowest-cost centers and the result of their pass, whose labels `output` keeps.

    Parameters
    ----------
    centers : float64 array of shape (n_clusters, n_features)
    output : LabelOutput
    name : str
        The name of `centers` among the recorded candidates.
    refine : bool
        Repeat the pass while the known gain exceeds `tol`, and never return a higher cost than that of `init`.
    relocates_centers : bool
        Collect the highest-cost rows, so that `improve_centers` can move a center to a cluster that has none.
    make_accumulator, improve_centers
        The fields of `PassSteps`.
    """
    config = problem.config
    labeler = BestLabeling(problem, output, make_accumulator)
    previous_cost = np.inf
    request = make_small_top_cost_request(problem, centers) if relocates_centers else AssignmentRequest()
    for pass_number in range(1, problem.budget.passes.max_passes + 1):
        result = labeler.run_pass(name if pass_number == 1 else f"{name}, pass {pass_number}", centers, request)
        if not refine or result.totals.cost >= previous_cost:
            break
        assert improve_centers is not None
        previous_cost = result.totals.cost
        with problem.context.profile_phase("refine"):
            centers, gain = improve_centers(problem, centers, result.totals, result.top_cost_rows)
            if gain <= config.tol * result.totals.cost:
                break
            if relocates_centers:
                centers = align_centers_to_labels(problem, centers)
                # The cost threshold of the previous request is too high for the improved centers.
                request = make_large_top_cost_request(problem, centers, problem.dataset.n_rows)
    if refine and config.init is not None:
        labeler.run_pass(INIT_NAME, config.init, AssignmentRequest())
    assert labeler.centers is not None and labeler.result is not None
    return labeler.centers, labeler.result


def estimate_assignment_resources(
    problem: FitProblem, relocates_centers: bool, make_accumulator: Callable[[np.ndarray], Accumulator]
) -> ResourceEstimate:
    """Estimate the passes of `assign_and_refine`."""
    config = problem.config
    n_sample_rows = int(problem.estimate_sample().expected_rows)
    n_top_cost_rows = get_large_row_count(problem, n_sample_rows) if relocates_centers else 0
    request = AssignmentRequest(n_top_cost_rows=n_top_cost_rows, make_accumulator=make_accumulator)
    return estimate_assignment_pass(problem, "assign", request)._replace(
        passes=2 if config.refine and config.init is not None else 1,
        extra_passes=problem.budget.passes.max_passes - 1 if config.refine else 0,
    )


def estimate_assignment_pass(problem: FitProblem, stage_name: str, request: AssignmentRequest) -> ResourceEstimate:
    """Estimate one pass that assigns every row to the centers of `problem`."""
    if stage_name == "assign":
        request = request._replace(target_recall=problem.config.target_recall)
    return estimate_assignment(problem.context, problem.dataset, problem.n_clusters, request, stage_name)


class BestLabeling:
    """Runs labeling passes, and keeps the centers, the result and the labels of the lowest-cost one."""

    def __init__(
        self, problem: FitProblem, output: LabelOutput, make_accumulator: Callable[[np.ndarray], Accumulator]
    ) -> None:
        self._problem = problem
        self._output = output
        self._make_accumulator = make_accumulator
        self.centers: np.ndarray | None = None
        self.result: AssignmentResult | None = None

    def run_pass(self, name: str, centers: np.ndarray, request: AssignmentRequest) -> AssignmentResult:
        problem = self._problem
        writer = self._output.create_writer()
        request = request._replace(metric=problem.metric, make_accumulator=self._make_accumulator, label_writer=writer)
        request = request._replace(target_recall=problem.config.target_recall)
        with problem.context.profile_phase("assign"):
            result = assign_dataset(problem.context, problem.dataset, centers, request)
        problem.recorder.record(name, result.totals.cost, is_estimate=False)
        if self.result is None or result.totals.cost < self.result.totals.cost:
            self.centers = centers
            self.result = result
            self._output.select_writer(writer)
        return result
