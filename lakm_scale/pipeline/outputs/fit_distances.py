"""Compute the distance from each row of a fit to the center of its label, for `export`."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.curation.row_labeler import RowLabeler
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.reduction import Reduction
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.scratch import spill_if_needed
from lakm_scale.pipeline.outputs.model_rows import OutputRequest, open_model_rows


class SpilledDistances(NamedTuple):
    """One float64 scratch file for each partition."""

    first_rows: list[int]
    arrays: list[np.ndarray | FileArray]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the distances of a non-empty range of input rows. That of a skipped row is NaN."""
        parts = []
        for index in range(bisect_right(self.first_rows, start) - 1, bisect_right(self.first_rows, stop - 1)):
            first_row = self.first_rows[index]
            parts.append(np.array(self.arrays[index][max(start - first_row, 0) : stop - first_row]))
        return np.concatenate(parts)


@contextmanager
def compute_fit_distances(request: OutputRequest) -> Iterator[SpilledDistances]:
    """Run one pass over the input of `request`. The result can be read until the block ends."""
    with open_model_rows(request) as rows:
        partitions = rows.dataset.partitions
        reduction = Reduction.collect(
            partial(_spill_distances, rows.labeler, rows.context.make_scratch_directory("distances")),
            work_bytes=FLOAT64_BYTES * max(partition.n_rows for partition in partitions),
        )
        with rows.context.profile_phase("distances"):
            arrays = run_pass(rows.context, rows.dataset, reduction)
        yield SpilledDistances([partition.first_row for partition in partitions], arrays)


def _spill_distances(labeler: RowLabeler, directory: str, blocks: BlockIterator) -> np.ndarray | FileArray:
    distances = np.full(blocks.n_rows, np.nan)
    for block, labeled in labeler.label_blocks(blocks):
        distances[block.positions] = labeled.distances
    return spill_if_needed(directory, f"distances-{blocks.first_row}", distances)
