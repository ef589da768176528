"""The input of every method: the data, the parameters, the random generator and, once drawn, the sample."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.budget import SearchBudget
from lakm_scale.algorithms.common.candidates import CandidateRecorder
from lakm_scale.algorithms.config import FitConfig
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.sampling import (
    SampleSize,
    StratifiedSample,
    draw_sample,
    estimate_sample_resources,
    estimate_sample_size,
)
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.sums import ClusterSums
from lakm_scale.kernels.distances.metrics import Metric
from lakm_scale.kernels.distances.row_distances import normalize_rows
from lakm_scale.limits import MIB

_SAMPLE_ROW_OVERHEAD_BYTES = 64  # a sampled row's group, row number, weights and priority
# The cost model of a row visit. Reading and summing a row cost as much as comparing it with some more centers, and
# each comparison has a fixed cost of some more features.
_OVERHEAD_CENTERS = 4
_OVERHEAD_CENTERS_PER_ITEM_BYTE = 4
_OVERHEAD_FEATURES = 16


class SampleRequest(NamedTuple):
    n_rows: int
    min_group_rows: int  # of each predicted cluster


@dataclass(frozen=True, eq=False)
class FitProblem:
    """One clustering problem. A derived problem shares the generator and the recorder of its original.

    Attributes
    ----------
    context : JobContext
        Runs the passes and tasks.
    dataset : Dataset
        The rows. Its groups are the predicted clusters.
    config : FitConfig
    rng : numpy.random.Generator
        The source of all randomness. Results depend on the order in which stages use it.
    drawn_sample : StratifiedSample, optional
        Set by `ensure_sample`.
    recorder : CandidateRecorder
        Collects the cost of each candidate solution, for the report.
    """

    context: JobContext
    dataset: Dataset
    config: FitConfig
    rng: np.random.Generator
    drawn_sample: StratifiedSample | None = None
    recorder: CandidateRecorder = field(default_factory=CandidateRecorder)

    @property
    def n_clusters(self) -> int:
        return self.config.n_clusters

    @property
    def metric(self) -> Metric:
        return self.config.metric

    @property
    def budget(self) -> SearchBudget:
        return self.config.budget

    @property
    def sample(self) -> StratifiedSample:
        """The sample that `ensure_sample` drew, which all stages share."""
        if self.drawn_sample is None:
            raise RuntimeError("This problem has no sample. Use the problem that ensure_sample(problem) returns.")
        return self.drawn_sample

    @property
    def sample_tolerance(self) -> float:
        """The `tol` of work on the sample, as a fraction of the cost."""
        return min(self.config.tol, self.budget.work.max_sample_tolerance)

    def with_config(self, **changes: Any) -> FitProblem:
        """Return the same problem with the fields `changes` of its `FitConfig` replaced."""
        return copy.replace(self, config=copy.replace(self.config, **changes))

    def get_sample_size(self) -> SampleRequest:
        """Return the size of the sample to draw. It depends on the data alone, never on the memory limit."""
        budget = self.budget.sampling
        dataset = self.dataset
        n_clusters = max(self.n_clusters, dataset.n_groups)
        row_bytes = dataset.n_features * dataset.dtype.itemsize + _SAMPLE_ROW_OVERHEAD_BYTES
        max_bytes = min(max(n_clusters * MIB // budget.clusters_per_mib, budget.min_byte_limit), budget.max_byte_limit)
        max_rows = max(max_bytes // row_bytes, budget.min_rows_per_cluster * n_clusters)
        target_rows = max(budget.rows_per_cluster * n_clusters, dataset.n_rows // budget.rows_per_sampled_row)
        n_rows = min(target_rows, max_rows)
        min_group_rows = n_rows // (budget.min_group_rows_divisor * n_clusters)
        return SampleRequest(n_rows, max(min_group_rows, self.config.sample_size or budget.min_rows_per_cluster))

    def estimate_sample(self) -> SampleSize:
        """Estimate the sample that `ensure_sample` would draw, without reading a row."""
        return estimate_sample_size(self.dataset, *self.get_sample_size())

    def estimate_sample_resources(self) -> ResourceEstimate:
        """Estimate the reads and the memory of `ensure_sample`."""
        return estimate_sample_resources(self.dataset, *self.get_sample_size())

    def get_row_visit_budget(self, pass_fraction: float) -> int:
        """Return the row visits that a stage may spend: `pass_fraction` of a full pass, or the free work if more."""
        dataset = self.dataset
        n_centers = self.n_clusters + _OVERHEAD_CENTERS + _OVERHEAD_CENTERS_PER_ITEM_BYTE * dataset.dtype.itemsize
        multiplications_per_row = n_centers * (dataset.n_features + _OVERHEAD_FEATURES)
        return int(max(pass_fraction * dataset.n_rows, self.budget.work.free_multiplications / multiplications_per_row))

    def map_tasks[T](
        self, function: Callable[[Any], T], items: Sequence[Any], task_multiplications: float = np.inf
    ) -> list[T]:
        """Apply `function` to each item: on local threads, or inline if `task_multiplications` is too small."""
        if len(items) > 1 and task_multiplications > self.budget.work.min_task_multiplications:
            return self.context.map(function, items)
        return [function(item) for item in items]

    def project_centers(self, centers: np.ndarray) -> np.ndarray:
        """Scale (n_centers, n_features) `centers` to length 1 if the problem is spherical.

        A center of length 0 becomes the first unit vector.
        """
        if not self.config.is_spherical:
            return centers
        unit_centers, zero_rows = normalize_rows(centers)
        unit_centers[zero_rows, 0] = 1
        return unit_centers

    def apply_lloyd_step(self, centers: np.ndarray, totals: ClusterSums) -> tuple[np.ndarray, float]:
        """Move `centers` to the means in `totals`. Return the new centers and a lower bound of the cost saved."""
        means = totals.compute_means(centers)
        new_centers = self.project_centers(means)
        gain = _sum_weighted_squares(totals.total_weights, centers - means)
        if self.config.is_spherical:
            gain -= _sum_weighted_squares(totals.total_weights, new_centers - means)
        return new_centers, gain


def ensure_sample(problem: FitProblem) -> FitProblem:
    """Return `problem` with a sample. Unless it has one, this reads from the dataset and advances `problem.rng`."""
    if problem.drawn_sample is not None:
        return problem
    sample = draw_sample(problem.context, problem.dataset, *problem.get_sample_size(), problem.rng)
    return copy.replace(problem, drawn_sample=sample)


def _sum_weighted_squares(weights: np.ndarray, rows: np.ndarray) -> float:
    return float(np.einsum("i,ij,ij->", weights, rows, rows))
