"""Label arrays that tasks write."""

import gc
import os
from itertools import pairwise

import numpy as np
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import oracles

from lakm_scale import LearningAugmentedKMeans, convert
from lakm_scale.store.labels import LabelSlice, create_label_array, write_label_slices


@given(st.lists(st.integers(1, 25), min_size=1, max_size=12), st.integers(1, 30))
def test_partitions_of_any_lengths_write_every_label_chunk(tmp_path_factory, lengths, chunk_rows):
    values = np.arange(sum(lengths)) % 100
    bounds = np.cumsum([0, *lengths])
    array = create_label_array(str(tmp_path_factory.mktemp("labels") / "a"), len(values), chunk_rows, np.arange(100))
    unwritten = [write_label_slices(array, [LabelSlice(start, values[start:stop])]) for start, stop in pairwise(bounds)]
    while len(unwritten) > 1:
        unwritten = [*unwritten[:-2], write_label_slices(array, unwritten[-2] + unwritten[-1])]
    assert unwritten == [[]]
    np.testing.assert_array_equal(zarr.open_array(array.path, mode="r")[:], values)


def test_scratch_labels_are_deleted_when_garbage_collected(tmp_path):
    points, predicted, _ = oracles.make_blobs(500, 4, 3)
    store = convert(points, tmp_path / "store", labels=predicted)
    scratch_dir = tmp_path / "scratch"
    scratch_dir.mkdir()
    labels = LearningAugmentedKMeans(scratch_dir=scratch_dir).fit(store, predicted).labels_
    gc.collect()
    assert len(os.listdir(scratch_dir)) == 1
    assert labels.compute().shape == (500,)
    del labels
    gc.collect()
    assert not os.listdir(scratch_dir)
