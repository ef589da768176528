"""Recognize the input of a fit under limits, whose labels `predict` cannot reproduce."""

import math
from functools import partial

from lakm_scale.algorithms.curation.row_labeler import RowLabeler
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.passes import run_pass
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.pipeline.fitted_model import FittedModel

_COST_RTOL = 1e-9  # the order of summation differs between the passes


def may_be_limited_fit_input(model: FittedModel, dataset: Dataset) -> bool:
    """Return whether limits kept rows of the fit from their nearest centers, and `dataset` has as many rows."""
    has_displaced_rows = model.report.get("sizes", {}).get("displaced_rows", 0) > 0
    has_size_limit = model.parameters.to_dict().get("max_cluster_size") is not None
    return (has_displaced_rows or has_size_limit) and model.labels is not None and len(model.labels) == dataset.n_rows


def reproduces_inertia(context: JobContext, model: FittedModel, dataset: Dataset, labeler: RowLabeler) -> bool:
    """Return whether the labels of the fit, which `labeler` reads, cost `inertia_` on `dataset`. It takes one pass."""
    if model.report["input"]["weighted"]:
        raise InputError(
            f"Cannot tell whether {dataset.name} is the input of the model's weighted fit, whose limits only its own "
            "labels meet. Pass use_fit_labels=True (--use-fit-labels) if it is, and otherwise False "
            "(--no-use-fit-labels)."
        )
    assert model.inertia is not None
    exponent = 1 if model.objective.is_spherical else 2  # a cosine distance is a cost
    with context.profile_phase("compare"):
        cost = run_pass(context, dataset, Reduction(partial(_sum_costs, labeler, exponent)))
    return math.isclose(cost, model.inertia, rel_tol=_COST_RTOL)


def _sum_costs(labeler: RowLabeler, exponent: int, blocks: BlockIterator) -> float:
    return sum(float((labeled.distances**exponent).sum()) for _, labeled in labeler.label_blocks(blocks))
