"""`OutlierStrategy`: what distinguishes one method with outliers from another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.outliers.robust_seeding import SeedingResult
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.objectives import SumObjective


class SeedingReport(NamedTuple):
    details: dict[str, Any]  # added to report["outliers"]
    notes: tuple[str, ...] = ()  # added to report["notes"]


@dataclass(frozen=True, kw_only=True)
class OutlierStrategy:
    """The steps that `solver.solve_with_outliers` delegates.

    Attributes
    ----------
    name : str
        The name of the method's candidates in the report.
    objective_type : type
        `SumObjective` or a subclass.
    seed_centers : callable
        (problem, rows, objective) -> SeedingResult.
    refine_centers : callable
        (problem, rows, objective, centers) -> centers. It must not increase the objective.
    uses_means : bool
        Whether centers are means, so that passes accumulate the sums of a Lloyd step. Otherwise they are data rows.
    min_relative_gain : float
        Swaps justify another pass if they reduce the objective on a coreset by more than this fraction, and `tol`.
    to_reported_cost : callable
        Converts an objective value to the unit that users see.
    describe_seeding : callable
        (config, seeding_threshold, radius) -> SeedingReport, where `radius` is that of the fitted model.
    """

    name: str
    objective_type: type[SumObjective]
    seed_centers: Callable[[FitProblem, WeightedRows, SumObjective], SeedingResult]
    refine_centers: Callable[[FitProblem, WeightedRows, SumObjective, np.ndarray], np.ndarray]
    uses_means: bool
    min_relative_gain: float
    to_reported_cost: Callable[[float], float]
    describe_seeding: Callable[[FitConfig, float, float], SeedingReport]
