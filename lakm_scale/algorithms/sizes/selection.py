"""Select the rows with the smallest keys in each group, exactly and in bounded memory, by radix selection."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.pages import reduce_pages
from lakm_scale.execution.checkpoint.serialization import register_record_types

_KEY_BITS = 64
_SIGN_BIT = np.uint64(1 << 63)


class KeyedRows(NamedTuple):
    """Some rows of one partition. Each column has shape (n_rows,), and may be a `FileArray`."""

    positions: Any  # ascending int64 indices in the partition
    groups: Any  # int32
    keys: Any  # uint64, distinct in the entire dataset

    def find_selected(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the indices of the rows that the result of `find_thresholds` selects."""
        return np.flatnonzero(self.keys[:] <= thresholds[self.groups[:]])


register_record_types({"keyed_rows": KeyedRows})


def make_keys(
    values: np.ndarray, row_numbers: np.ndarray, n_rows: int, is_last: np.ndarray | bool = False
) -> np.ndarray:
    """Return uint64 keys that sort by `is_last`, by the leading bits of the float64 `values`, then by row number."""
    bits = values.view(np.uint64)
    ordered = np.where(bits >= _SIGN_BIT, ~bits, bits | _SIGN_BIT) >> 1
    row_bits = int(n_rows).bit_length()
    return (ordered >> row_bits << row_bits) | row_numbers.astype(np.uint64) | is_last * _SIGN_BIT


def find_thresholds(
    problem: FitProblem, pages: Sequence[KeyedRows], counts: np.ndarray, quotas: np.ndarray
) -> np.ndarray:
    """Return the (n_groups,) uint64 thresholds that exactly `quotas` of the keys of each group do not exceed.

    `counts` holds the rows of each group in `pages`, and `1 <= quotas <= counts`.
    """
    budget = problem.budget.sizes
    groups = np.arange(len(counts))
    lower_bounds = np.zeros(len(counts), np.uint64)
    n_open_bits = _KEY_BITS
    while counts.sum() > max(budget.max_collected_keys, 2 * len(counts)):
        n_bits = min(max((budget.max_histogram_bins // len(counts)).bit_length() - 1, 1), n_open_bits)
        histogram = reduce_pages(problem, partial(_count_keys, lower_bounds, n_open_bits, n_bits), operator.add, pages)
        cumulative = histogram.cumsum(axis=1)
        bins = (cumulative < quotas[:, None]).sum(axis=1)
        counts = histogram[groups, bins]
        quotas = quotas - (cumulative[groups, bins] - counts)
        n_open_bits -= n_bits
        lower_bounds = lower_bounds | (bins.astype(np.uint64) << n_open_bits)
    collected = reduce_pages(problem, partial(_collect_keys, lower_bounds, n_open_bits), operator.add, pages)
    key_groups, keys = map(np.concatenate, zip(*collected, strict=True))
    return keys[np.lexsort((keys, key_groups))[counts.cumsum() - counts + quotas - 1]]


def _collect_keys(lower_bounds: np.ndarray, n_open_bits: int, page: KeyedRows) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the groups and the keys that differ from the bound of their group only in the last `n_open_bits`."""
    groups = page.groups[:]
    keys = page.keys[:]
    is_in_range = (keys ^ lower_bounds[groups]) <= np.uint64((1 << n_open_bits) - 1)
    return [(groups[is_in_range], keys[is_in_range])]


def _count_keys(lower_bounds: np.ndarray, n_open_bits: int, n_bits: int, page: KeyedRows) -> np.ndarray:
    ((groups, keys),) = _collect_keys(lower_bounds, n_open_bits, page)
    bins = ((keys - lower_bounds[groups]) >> (n_open_bits - n_bits)).astype(np.int64)
    bins += groups.astype(np.int64) << n_bits
    return np.bincount(bins, minlength=len(lower_bounds) << n_bits).reshape(len(lower_bounds), -1)
