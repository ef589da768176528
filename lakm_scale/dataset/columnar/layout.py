"""`ColumnLayout`: how the rows of a dataset are assigned to slots and encoded for transposition."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.kernels.distances.row_distances import compute_row_norms
from lakm_scale.kernels.statistics.quickselect import argsort_by_group

# Takes the groups and the int64 input row indices of some rows, and returns the mask of those in the second half.
type SplitFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class GroupedBlock(NamedTuple):
    """A block, with the order by slot of its rows that have a prediction and a positive weight."""

    points: np.ndarray  # (n_rows, n_features)
    weights: np.ndarray | None  # (n_rows,) float64
    scales: np.ndarray | None  # (n_rows,) float64 inverse row norms
    order: np.ndarray  # int64 row indices
    bounds: np.ndarray  # (n_slots + 1,) int64 offsets of the slots in `order`


@dataclass(frozen=True)
class ColumnLayout:
    """A slot holds the rows of one group. With `split_function`, slot `n_groups + group` holds its second half."""

    n_groups: int
    n_features: int
    dtype: np.dtype  # of the dataset's blocks
    stored_bytes: int  # of one value in the input
    is_weighted: bool
    split_function: SplitFunction | None

    @classmethod
    def from_dataset(cls, dataset: Dataset, split_function: SplitFunction | None) -> ColumnLayout:
        stored_bytes = dataset.n_bytes // (dataset.n_rows * dataset.n_features)
        return cls(
            dataset.n_groups, dataset.n_features, dataset.dtype, stored_bytes, dataset.is_weighted, split_function
        )

    @property
    def is_scaled(self) -> bool:
        """Whether tiles hold narrow input values and a scale for each row, instead of normalized float64 values."""
        return self.stored_bytes < self.dtype.itemsize

    @property
    def value_bytes(self) -> int:
        """The bytes of a row in a tile, without its weight and scale."""
        return self.n_features * self.stored_bytes

    @property
    def n_slots(self) -> int:
        return self.n_groups * (1 if self.split_function is None else 2)

    def iter_grouped_blocks(self, blocks: BlockIterator) -> Iterator[GroupedBlock]:
        """Sort the rows of each block by slot. If `is_scaled`, the pass must declare `BlockHandling.normalizes`."""
        for block in blocks:
            is_excluded = block.groups == self.n_groups
            if block.weights is not None:
                is_excluded |= block.weights == 0
            scales = None
            if self.is_scaled:
                norms = compute_row_norms(block.points)
                if not norms.all():
                    blocks.normalize_block(block)  # raises for an all-zero row, unless invalid rows are skipped
                    is_excluded |= norms == 0
                    norms = np.where(norms == 0, 1, norms)
                scales = 1 / norms
            slots = block.groups
            if self.split_function is not None:
                is_second_half = self.split_function(block.groups, block.positions + np.int64(blocks.first_row))
                slots = slots + is_second_half * np.int32(self.n_groups)
            slots = np.where(is_excluded, np.int32(self.n_slots), slots)
            yield GroupedBlock(block.points, block.weights, scales, *argsort_by_group(slots, self.n_slots))
