"""Passes whose tasks check or normalize their blocks themselves."""

import numpy as np
import pytest

from lakm_scale import InputError
from lakm_scale.dataset.input.preparation import open_input
from lakm_scale.dataset.partitions import BlockHandling
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.job import open_job
from lakm_scale.execution.reduction import Reduction


def count_nan_blocks(blocks):
    """Count the blocks that contain NaN, and raise for them in every partition except the first."""
    nan_blocks = [block for block in blocks if np.isnan(block.points).any()]
    if blocks.first_row:
        for block in nan_blocks:
            blocks.check_finite(block)
    return len(nan_blocks)


def test_pass_with_checks_finite_leaves_check_to_task(small_partitions):
    points = np.ones((4000, 4))
    points[5] = np.nan
    handling = BlockHandling(checks_finite=True)
    with open_job() as context:
        dataset = open_input(context, points).to_dataset(context, np.empty(0), 0)
        assert run_pass(context, dataset, Reduction(count_nan_blocks), handling=handling) == 1
        points[3000] = np.nan
        with pytest.raises(InputError, match="row 3,000"):
            run_pass(context, dataset, Reduction(count_nan_blocks), handling=handling)


def test_pass_with_normalizes_leaves_normalization_to_task():
    points = np.array([[3, 4], [0, 0], [0, 2]], np.uint8)

    def collect_points(blocks):
        return [(block.points, blocks.normalize_block(block).points) for block in blocks]

    with open_job() as context:
        dataset = open_input(context, points, skip=True).to_dataset(context, np.empty(0), 0, normalize=True)
        handling = BlockHandling(normalizes=True)
        [(raw_points, unit_points)] = run_pass(context, dataset, Reduction(collect_points), handling=handling)
    np.testing.assert_array_equal(raw_points, points, strict=True)
    np.testing.assert_allclose(unit_points, [[0.6, 0.8], [0, 1]])
