"""Count the valid rows and the total weight of each predicted cluster."""

import copy
from functools import partial

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction


def needs_group_counts(dataset: Dataset) -> bool:
    """Return whether weights or skipped rows make the group totals differ from the counts of the labels."""
    options = dataset.scan_options
    may_skip_rows = options is not None and options.skip_invalid and (options.check_finite or options.normalize)
    return dataset.is_weighted or may_skip_rows


def ensure_group_counts(context: JobContext, dataset: Dataset) -> Dataset:
    """Return `dataset` with exact `group_counts` and `group_weights`, which takes a pass if `needs_group_counts`."""
    if not needs_group_counts(dataset):
        return dataset
    with context.profile_phase("count"):
        return recount_groups(context, dataset)


def recount_groups(context: JobContext, dataset: Dataset) -> Dataset:
    """Run one pass, and return a new `Dataset` with the `group_counts` and `group_weights` that it found."""
    counts, weights = run_pass(context, dataset, Reduction(partial(_count_partition_groups, dataset.n_groups)))
    return copy.replace(dataset, group_counts=counts, group_weights=weights)


def _count_partition_groups(n_groups: int, blocks: BlockIterator) -> np.ndarray:
    """Return the row counts stacked on the weights, so that partial results combine by addition."""
    totals = np.zeros((2, n_groups + 1))
    counts, weights = totals
    for block in blocks:
        counts += np.bincount(block.groups, minlength=n_groups + 1)
        weights += np.bincount(block.groups, block.weights, minlength=n_groups + 1)
    return totals
