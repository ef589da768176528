"""The fallbacks for missing private APIs of Dask."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import fits

import lakm_scale
from lakm_scale import convert, dask_compat
from lakm_scale.execution.executors.dask_worker import WorkerRequirements

PRIVATE_API = re.compile(
    r"dask\.(_?task_spec|base|optimization|system)\b|\._meta\b|\"_meta\"|\b_data_producer|memory_manager|worker\.state\b"
)
IMPORT_WITHOUT_PRIVATE_MODULES = """
import os, sys
import distributed  # which itself needs these modules
sys.modules.update(dict.fromkeys(["dask.task_spec", "dask.base", "dask.optimization", "dask.system"]))
import lakm_scale.execution.executors.dask_executor
from lakm_scale.execution.job import open_job
with open_job() as context:
    assert context.budget.n_jobs == os.process_cpu_count()
"""


@pytest.fixture
def reload_task_spec():
    dask_compat._load_task_spec.cache_clear()
    yield
    dask_compat._load_task_spec.cache_clear()


class CollectionWithoutMeta:
    """A Dask collection whose `_meta` attribute is hidden."""

    to_delayed = None

    def __init__(self, collection):
        self._collection = collection

    def __getattr__(self, name):
        if name == "_meta":
            raise AttributeError(name)
        return getattr(self._collection, name)


def test_private_apis_appear_only_in_compat_module():
    sources = Path(lakm_scale.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if PRIVATE_API.search(path.read_text())] == ["dask_compat.py"]


def test_installed_dask_needs_no_fallback(client):
    def inspect_worker(dask_worker):
        return dask_compat.get_worker_thread_count(dask_worker), bool(dask_compat.get_worker_memory_limit(dask_worker))

    assert dask_compat._load_task_spec().has_producer_flag
    assert set(client.run(inspect_worker).values()) == {(1, True)}


@pytest.mark.slow
def test_import_succeeds_without_private_modules():
    subprocess.run([sys.executable, "-c", IMPORT_WITHOUT_PRIVATE_MODULES], check=True)


def test_cluster_fit_and_transform_without_task_spec(client, tmp_path, small_partitions, monkeypatch, reload_task_spec):
    points, predicted = fits.make_rows(10_000)
    store = convert(points, tmp_path / "store", labels=predicted)
    monkeypatch.setitem(sys.modules, "dask.task_spec", None)
    assert isinstance(dask_compat.make_task("key", int), tuple)
    model = fits.make_model("mean", client=client).fit(store)
    expected = fits.make_model("mean").fit(store)
    fits.assert_identical(model, expected)
    np.testing.assert_array_equal(model.transform(store).compute(scheduler=client), expected.transform(points))


def test_make_task_without_producer_flag(monkeypatch, reload_task_spec):
    class Task:
        def __init__(self, key, function, *arguments):
            self.arguments = arguments

    monkeypatch.setattr("dask.task_spec.Task", Task)
    assert dask_compat.make_task("key", int, (1,), is_data_producer=True).arguments == (1,)


def test_worker_without_private_attributes_has_budget_and_is_never_cancelled():
    worker = SimpleNamespace(address="address")
    budget = WorkerRequirements(lakm_scale.__version__, {}, 2**20, None).get_worker_budget(worker)
    assert (budget.memory_bytes, budget.n_jobs) == (2**20, dask_compat.get_cpu_count())
    assert dask_compat.make_scheduler_cancellation_check(worker)() is False


def test_get_cpu_count_without_dask_system(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask.system", None)
    assert dask_compat.get_cpu_count() == os.process_cpu_count()


@pytest.mark.parametrize("wrap", [lambda collection: collection, CollectionWithoutMeta], ids=["private", "fallback"])
def test_get_meta_returns_empty_block(wrap):
    array_meta = dask_compat.get_meta(wrap(da.ma.masked_equal(da.ones((6, 2), dtype="int16", chunks=3), 0)))
    assert (type(array_meta), array_meta.shape, array_meta.dtype) == (np.ma.MaskedArray, (0, 0), np.int16)
    frame = pd.DataFrame({"x": [1.5, 2.5], "y": [1, 2]})
    pd.testing.assert_frame_equal(dask_compat.get_meta(wrap(dd.from_pandas(frame, 2))), frame[:0])
    assert dask_compat.get_meta(frame) is None


@pytest.mark.parametrize("has_private_api", [True, False])
def test_compute_delayed_groups_yields_blocks_in_order(has_private_api, monkeypatch):
    blocks = list((da.arange(6, chunks=2) + 1).to_delayed())
    if not has_private_api:
        monkeypatch.delattr("dask.optimization.cull")
    values = dask_compat.compute_delayed_groups([blocks[:2], blocks[2:]])
    assert [block.tolist() for block in values] == [[1, 2], [3, 4], [5, 6]]
