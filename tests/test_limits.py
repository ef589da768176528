"""The default memory limit and thread count under cgroups, joblib, OpenMP variables and Dask."""

import multiprocessing
import pickle

import joblib
import pytest

from lakm_scale import limits
from lakm_scale.limits import DEFAULT_MEMORY_LIMIT, MIB, MemoryLimitError, ResourceBudget

DASK_VARIABLES = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": "65536", "PYTHONHASHSEED": "6640"}
V1_MEMBERSHIP = "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n1:name=systemd:/\n0::/"
V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 256 * MIB}, 128 * MIB),
        ("0::/", {"memory.max": "max"}, DEFAULT_MEMORY_LIMIT),
        ("0::/job/step", {"job/memory.max": 256 * MIB, "job/step/memory.max": "max"}, 128 * MIB),
        ("0::/job/step", {"job/memory.max": 256 * MIB, "job/step/memory.max": 64 * MIB}, 32 * MIB),
        ("0::/job/step", {"other/memory.max": 256 * MIB}, DEFAULT_MEMORY_LIMIT),
        ("4:memory:/docker/id", {"memory/memory.limit_in_bytes": 256 * MIB}, 128 * MIB),
        (
            V1_MEMBERSHIP,
            {
                "memory/other/memory.limit_in_bytes": MIB,
                "memory/slurm/job_7/memory.limit_in_bytes": 256 * MIB,
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
            },
            128 * MIB,
        ),
    ],
)
def test_default_memory_limit_respects_cgroups(membership, files, expected, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(limits, "_get_system_memory", limits._get_system_memory.__wrapped__)
    assert ResourceBudget.from_options(n_jobs=1).memory_bytes == expected


@pytest.fixture
def set_variables(monkeypatch):
    """A function that sets environment variables, on a machine of 8 cores with none of Dask's variables."""
    monkeypatch.setattr(limits, "_get_core_count", lambda: 8)
    for name in DASK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.mark.parametrize(
    ("value", "expected"), [("1", 1), ("3", 3), ("4,2", 4), ("64", 8), ("0", 8), ("", 8), ("x", 8)]
)
def test_default_thread_count_respects_omp_num_threads(value, expected, set_variables):
    set_variables({"OMP_NUM_THREADS": value})
    assert ResourceBudget.from_options().n_jobs == expected
    assert ResourceBudget.from_options(n_jobs=-1).n_jobs == 8
    assert ResourceBudget.from_options(n_jobs=5).n_jobs == 5


def test_variables_that_dask_sets_limit_neither_the_client_nor_a_worker_budget(set_variables, monkeypatch):
    set_variables(DASK_VARIABLES)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    assert ResourceBudget.from_options().n_jobs == 8
    monkeypatch.setattr(multiprocessing, "parent_process", multiprocessing.current_process)
    assert ResourceBudget.for_worker("address", 2**30, 4, None, None).n_jobs == 4
    assert ResourceBudget.from_options().n_jobs == 1  # a separate job inside one task


def test_local_cluster_leaves_the_default_thread_count_of_the_client(client):
    assert ResourceBudget.from_options().n_jobs == limits._get_core_count()
    assert client.submit(lambda: ResourceBudget.from_options().n_jobs).result() == 1


@pytest.mark.parametrize(("n_jobs", "expected"), [(None, 8), (2, 2), (-1, 8), (-2, 7)])
def test_default_thread_count_respects_joblib_configuration(n_jobs, expected, set_variables):
    with joblib.parallel_config(n_jobs=n_jobs):
        assert ResourceBudget.from_options().n_jobs == expected
    assert ResourceBudget.from_options().n_jobs == 8


@pytest.mark.slow
def test_joblib_worker_processes_use_their_share_of_the_cores():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        budgets = joblib.Parallel(2)(joblib.delayed(ResourceBudget.from_options)() for _ in range(2))
    assert [budget.n_jobs for budget in budgets] == [1, 1]


def test_memory_limit_error_keeps_its_requirement_when_pickled():
    with pytest.raises(MemoryLimitError) as raised:
        ResourceBudget(MIB, 1).get_thread_count(2 * MIB + 1)
    restored = pickle.loads(pickle.dumps(raised.value))
    assert (str(restored), restored.requirement.memory_limit) == (str(raised.value), 3 * MIB)
