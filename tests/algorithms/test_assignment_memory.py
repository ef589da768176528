"""The memory estimate of an assignment pass covers the arrays of its accumulator."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from lakm_scale.algorithms.common.assignment import AssignmentRequest, estimate_assignment_state_bytes
from lakm_scale.kernels.accumulators.median_step import MedianStepAccumulator
from lakm_scale.kernels.accumulators.sums import SumAccumulator
from lakm_scale.kernels.accumulators.weiszfeld import WeiszfeldAccumulator
from lakm_scale.kernels.distances.metrics import MANHATTAN

CENTERS = np.zeros((5, 1000))


@pytest.mark.parametrize(
    ("make_accumulator", "array_count"),
    [(SumAccumulator, 1), (partial(MedianStepAccumulator, MANHATTAN, CENTERS + 1), 2), (WeiszfeldAccumulator, 3)],
)
def test_estimate_counts_each_array_of_the_totals(make_accumulator, array_count):
    dataset = SimpleNamespace(n_features=CENTERS.shape[1], dtype=CENTERS.dtype)
    estimate = estimate_assignment_state_bytes(dataset, 5, AssignmentRequest(make_accumulator=make_accumulator))
    assert array_count * CENTERS.nbytes < estimate < (array_count + 0.1) * CENTERS.nbytes
