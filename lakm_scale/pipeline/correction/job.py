"""The steps that `correct_labels` and `suspects` share: check the memory, and fit a `Corrector`."""

from collections.abc import Iterator

import numpy as np

from lakm_scale.algorithms.label_correction import budget as correction_budget
from lakm_scale.algorithms.label_correction.corrector import (
    CorrectionPlan,
    Corrector,
    estimate_fit_resources,
    fit_corrector,
    plan_correction,
)
from lakm_scale.algorithms.label_correction.passes import estimate_final_pass
from lakm_scale.algorithms.label_correction.soft_labels import SoftLabels
from lakm_scale.algorithms.label_correction.suspects import SuspectLimit
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.memory_advice import require_memory
from lakm_scale.execution.resources import ResourceEstimate

MIN_CLASSES = 2


def count_labeled_classes(dataset: Dataset) -> int:
    return int(np.count_nonzero(dataset.group_counts[:-1]))


def estimate_correction_stages(
    context: JobContext, dataset: Dataset, method: str, limit: SuspectLimit
) -> Iterator[ResourceEstimate]:
    """Estimate `prepare_corrector` and the final pass. With fewer than MIN_CLASSES classes, neither runs."""
    if count_labeled_classes(dataset) >= MIN_CLASSES:
        budget = correction_budget.DEFAULT_BUDGET
        plan = plan_correction(dataset, method, budget)
        yield from estimate_fit_resources(dataset, plan, budget)
        yield estimate_final_pass(context, dataset, plan, budget, limit)


def prepare_corrector(
    context: JobContext,
    opened_input: OpenedInput,
    dataset: Dataset,
    classes: np.ndarray,
    method: str,
    limit: SuspectLimit,
    rng: np.random.Generator,
) -> tuple[CorrectionPlan, Corrector]:
    """Fit to a `dataset` with exact counts of at least MIN_CLASSES `classes`, if the entire job fits in memory.

    `limit` is that of the final pass.
    """
    budget = correction_budget.DEFAULT_BUDGET
    plan = plan_correction(dataset, method, budget)
    require_memory(context, lambda trial_context: estimate_correction_stages(trial_context, dataset, method, limit))
    return plan, fit_corrector(context, dataset, plan, budget, rng, _load_soft_labels(opened_input, classes))


def _load_soft_labels(opened_input: OpenedInput, classes: np.ndarray) -> SoftLabels | None:
    matrix = None if opened_input.load_probabilities is None else opened_input.load_probabilities()
    if matrix is None:
        return None
    column_of_label = {label: column for column, label in enumerate(matrix.classes.tolist())}
    columns = [column_of_label.get(label) for label in classes.tolist()]
    # The `init` of `suspects` may add classes that have no column. The arg-max then serves as a hard label.
    return None if None in columns else SoftLabels(matrix, np.array(columns))
