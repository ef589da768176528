"""A lazily reweighted or sampled view of a `Dataset`."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.partitions import Block, HashWindow, Partition, RawBlock, ScanOptions

# Returns the (n_rows,) float64 weights of a block's rows in the subset, or None to keep the block unchanged.
type WeightFunction = Callable[[Block], np.ndarray | None]


@dataclass(frozen=True, kw_only=True)
class _SubsetPartition(Partition):
    parent: Partition
    compute_weights: WeightFunction
    window: HashWindow | None

    @property
    def is_sampled(self) -> bool:
        return self.window is not None

    def get_checksum_key(self) -> str | None:
        return self.parent.get_checksum_key()

    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        return self.parent.read_raw_blocks(scan_options)

    def iter_blocks(self, scan_options: ScanOptions, count_bytes: Callable[[int], None]) -> Iterator[Block]:
        for block in self.parent.iter_blocks(copy.replace(scan_options, window=self.window), count_bytes):
            weights = self.compute_weights(block)
            if weights is None:
                yield block
            elif weights.any():
                yield block._replace(weights=weights)


def make_subset(
    dataset: Dataset, compute_weights: WeightFunction, is_weighted: bool, window: HashWindow | None = None
) -> Dataset:
    """Return a view of `dataset`. It has the group totals of `dataset` until `recount_groups` recomputes them.

    Parameters
    ----------
    dataset : Dataset
        An input, not an in-memory sample.
    compute_weights : WeightFunction
        Applied to every block in every pass. It must be picklable.
    is_weighted : bool
        Whether the resulting blocks have weights.
    window : HashWindow, optional
        Keep only the rows of this sample.
    """
    partitions = [
        _SubsetPartition(**parent.get_row_range_fields(), parent=parent, compute_weights=compute_weights, window=window)
        for parent in dataset.partitions
    ]
    return copy.replace(dataset, partitions=partitions, is_weighted=is_weighted)
