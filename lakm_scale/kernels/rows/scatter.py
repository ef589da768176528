"""Scatter the labels and costs of a block to input order, and count label changes. Exact; all arrays are flat."""

import numpy as np

from lakm_scale.kernels.jit.compiler import kernel

_BLOCK_ROWS = 256  # short enough that most blocks of a store lie within one predicted cluster


@kernel
def scatter_labels(labels: np.ndarray, values: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    """Set `out[positions[i]] = values[labels[i]]`, where `values` maps each int32 center index to its output label."""
    for i in range(len(labels)):
        out[positions[i]] = values[np.uint32(labels[i])]


@kernel
def count_label_changes(labels: np.ndarray, groups: np.ndarray, change_counts: np.ndarray) -> None:
    """Add to `change_counts[group]` the number of rows whose int32 label differs from their predicted int32 group.

    A block with a single group, which is usual in a store, needs only the first, vectorized loop.
    """
    for start in range(0, len(labels), _BLOCK_ROWS):
        block_labels = labels[start : start + _BLOCK_ROWS]
        block_groups = groups[start : start + _BLOCK_ROWS]
        differing_bits = np.int32(0)
        count = np.int32(0)
        for i in range(len(block_labels)):
            differing_bits = np.int32(differing_bits | (block_groups[i] ^ block_groups[0]))
            count = np.int32(count + (block_labels[i] != block_groups[i]))
        if not differing_bits:
            change_counts[block_groups[0]] += count
            continue
        for i in range(len(block_labels)):
            change_counts[np.uint32(block_groups[i])] += block_labels[i] != block_groups[i]


@kernel
def scatter_costs(
    positions: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    labels_out: np.ndarray,
    costs_out: np.ndarray,
) -> float:
    """Write the (n_samples,) `labels` and `costs` to the outputs at `positions`, and return the maximum cost."""
    max_cost = 0.0
    for i in range(len(positions)):
        labels_out[positions[i]] = labels[i]
        costs_out[positions[i]] = costs[i]
        max_cost = max(max_cost, costs[i])
    return max_cost
