"""Sum the rows of each group, with a state whose size does not grow with the number of groups.

A large table is computed one range of groups at a time. The rows of a group are added in the same order whatever its
range, so the sums depend neither on the ranges nor on the worker count.
"""

from functools import partial

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.sums import ClusterSums, SumAccumulator, count_clusters_per_table


def sum_groups(context: JobContext, dataset: Dataset) -> ClusterSums:
    """Return the (n_groups + 1, n_features) weighted sums and the weights of the groups. `cost` is undefined.

    The last group holds the rows without a prediction. Each range of `count_clusters_per_table` groups takes one pass.
    """
    ranges = _split_groups(dataset)
    if len(ranges) == 1:
        return _sum_range(context, dataset, ranges[0])
    totals = ClusterSums(np.empty((dataset.n_groups + 1, dataset.n_features)), np.empty(dataset.n_groups + 1), 0.0)
    with context.memory.reserve(totals.sums.nbytes):
        for groups in ranges:
            range_totals = _sum_range(context, dataset, groups)
            totals.sums[groups.start : groups.stop] = range_totals.sums
            totals.total_weights[groups.start : groups.stop] = range_totals.total_weights
    return totals


def estimate_group_sum_resources(dataset: Dataset, stage_name: str) -> ResourceEstimate:
    """Estimate the resources of `sum_groups`."""
    ranges = _split_groups(dataset)
    table_bytes = _get_table_bytes(dataset, range(dataset.n_groups + 1)) if len(ranges) > 1 else 0
    estimate = dataset.estimate_pass(stage_name, _get_table_bytes(dataset, ranges[0]))
    return estimate._replace(passes=len(ranges), reserved_bytes=table_bytes)


def _split_groups(dataset: Dataset) -> list[range]:
    groups = range(dataset.n_groups + 1)
    step = count_clusters_per_table(dataset.n_features) + 1  # so that the unlabeled rows need no range of their own
    return [groups[start : start + step] for start in groups[::step]]


def _get_table_bytes(dataset: Dataset, groups: range) -> int:
    return len(groups) * dataset.n_features * FLOAT64_BYTES


def _sum_range(context: JobContext, dataset: Dataset, groups: range) -> ClusterSums:
    sum_partition = partial(_sum_partition, groups.start, groups.stop, dataset.n_groups, dataset.n_features)
    reduction = Reduction(sum_partition, ClusterSums.merge, state_bytes=_get_table_bytes(dataset, groups))
    return run_pass(context, dataset, reduction)


def _sum_partition(start: int, stop: int, n_groups: int, n_features: int, blocks: BlockIterator) -> ClusterSums:
    accumulator = SumAccumulator(np.zeros((stop - start, n_features)))
    for block in blocks:
        if stop - start <= n_groups:
            block = block.take(np.flatnonzero((start <= block.groups) & (block.groups < stop)))
            block = block._replace(groups=block.groups - start)
        accumulator.add(block.points, block.groups, block.weights)
    return accumulator.get_totals()
