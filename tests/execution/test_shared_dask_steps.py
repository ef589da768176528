"""A Dask input whose blocks share a step is computed on threads with a linear number of tasks."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.callbacks import Callback

from lakm_scale import convert, dask_compat
from lakm_scale.execution.job import open_job
from lakm_scale.execution.reduction import DaskChunks, Reduction
from lakm_scale.formats.chunked import slabs

BLOCK_ROWS = 4
TRANSFORMS = {
    "centered": lambda x: x - x.mean(0),
    "standardized": lambda x: (centered := x - x.mean(0)) / centered.std(0),
    "cumulative": lambda x: x.cumsum(0),
    "differences": lambda x: x[1:] - x[:-1],
}


class TaskCounter(Callback):
    count = 0

    def _pretask(self, key, graph, state):
        self.count += 1


def make_values(block_count):
    return np.random.default_rng(0).normal(size=(BLOCK_ROWS * block_count, 3))


def count_group_tasks(transform, block_count):
    values = make_values(block_count)
    blocks = transform(da.from_array(values, (BLOCK_ROWS, 3))).to_delayed().flat
    with TaskCounter() as counter:
        actual = np.concatenate(list(dask_compat.compute_delayed_groups([block] for block in blocks)))
    np.testing.assert_allclose(actual, transform(values), atol=1e-12)
    return counter.count


@pytest.mark.parametrize("name", TRANSFORMS)
def test_task_count_is_linear_in_the_block_count(name):
    assert count_group_tasks(TRANSFORMS[name], 48) < 5 * count_group_tasks(TRANSFORMS[name], 12)


def test_large_shared_result_is_recomputed_and_not_retained(monkeypatch):
    monkeypatch.setattr(dask_compat, "_MAX_RETAINED_BYTES", 0)
    monkeypatch.setattr(dask_compat, "_SMALL_RESULT_BYTES", 0)
    assert count_group_tasks(TRANSFORMS["centered"], 12) > 12 * 12


@pytest.mark.parametrize("consumer", ["convert", "reduction"])
def test_each_source_block_is_loaded_twice(consumer, tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1)
    values = make_values(12)
    loaded_blocks = []

    def load_block(block_id):
        loaded_blocks.append(block_id)
        return values[BLOCK_ROWS * block_id[0] :][:BLOCK_ROWS]

    points = da.map_blocks(load_block, chunks=((BLOCK_ROWS,) * 12, (3,)), meta=values[:0, :0])
    centered = points - points.mean(0)
    if consumer == "convert":
        assert len(convert(centered, tmp_path / "store")) == len(values)
    else:
        with open_job(n_jobs=3) as context:
            chunks = context.run(Reduction.collect(lambda chunk: chunk.values), DaskChunks(centered))
        np.testing.assert_allclose(np.concatenate(chunks), values - values.mean(0))
    assert len(loaded_blocks) == 2 * 12


@pytest.mark.parametrize("shuffle_method", ["disk", "tasks"])
def test_shuffled_frame_yields_each_row_once(shuffle_method):
    frame = dd.from_pandas(pd.DataFrame({"key": np.arange(60) % 7, "row": np.arange(60)}), 5)
    partitions = frame.shuffle("key", shuffle_method=shuffle_method).to_delayed()
    rows = pd.concat(dask_compat.compute_delayed_groups([partition] for partition in partitions))["row"]
    assert sorted(rows) == list(range(60))
