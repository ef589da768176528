"""`JobContext` and its components."""

import copy
import dataclasses
import os

import numpy as np
import pytest

from lakm_scale import InputError
from lakm_scale.execution.job import open_job
from lakm_scale.execution.profiler import PhaseProfile
from lakm_scale.execution.reduction import Reduction, TaskProgress
from lakm_scale.limits import LIBRARY_BYTES, MIB, ResourceBudget


@pytest.fixture
def context(tmp_path):
    with open_job(memory_limit=100 * MIB, n_jobs=8, scratch_dir=tmp_path) as context:
        yield context


def test_context_is_frozen(context):
    with pytest.raises(dataclasses.FrozenInstanceError):
        context.journal = None
    with pytest.raises(AttributeError):
        context.memory.reserved_bytes = 1


def test_derived_context_shares_memory_and_state(context):
    derived = copy.replace(context, journal=None)
    derived.memory.retain(MIB)
    assert context.local_budget.memory_bytes == 99 * MIB
    assert derived.get_state(dict) is context.get_state(dict)


def test_reserved_memory_limits_concurrent_tasks(context):
    with context.memory.reserve(70 * MIB):
        assert context.count_concurrent_tasks(10 * MIB) == 3
        assert context.count_concurrent_tasks(30 * MIB) == 1
        with pytest.raises(InputError, match="needs 101 MiB"):
            context.count_concurrent_tasks(30 * MIB, pending_bytes=MIB)
    assert context.count_concurrent_tasks(10 * MIB) == 8


def test_input_checks_run_only_after_a_pass(context):
    calls = []
    context.input_checks.add(lambda: calls.append("check"))
    context.run(Reduction(calls.append), ["task"])
    context.run(Reduction(calls.append), ["pass"], row_counts=[1])
    assert calls == ["task", "pass", "check"]


def test_run_rejects_invalid_arguments(context):
    with pytest.raises(ValueError, match="partitions must not be empty"):
        context.run(Reduction(int), [])
    with pytest.raises(ValueError, match="is_long_running=True"):
        context.run(Reduction(int), [1], TaskProgress(1, int))


def test_released_scratch_outlives_the_job(tmp_path):
    with open_job(scratch_dir=tmp_path) as context:
        released_file = context.scratch.spill_array(np.arange(3))
        released = context.scratch.release()
        other_file = context.scratch.spill_array(np.arange(3))
    assert os.path.exists(released_file.path)
    assert not os.path.exists(other_file.path)
    released.close()
    assert not os.listdir(tmp_path)


def test_phase_profile_has_documented_report_keys():
    phase = PhaseProfile("assign", 0.5, 1, 2, 3, 4)
    expected = {"name": "assign", "seconds": 0.5, "passes": 1, "bytes_read": 2, "tasks": 3, "resumed_tasks": 4}
    assert phase.to_json() == expected


def test_worker_budget_is_within_worker_limits():
    usable_bytes = int(0.7 * 2**30) - LIBRARY_BYTES
    assert ResourceBudget.for_worker("address", 2**30, 8, None, -2) == ResourceBudget(usable_bytes, 7, "address")
    assert ResourceBudget.for_worker("address", 2**30, 2, MIB, 16) == ResourceBudget(MIB, 2)
