"""Uncached chunks are read with direct I/O, with the same results as mapped ones."""

import os
import weakref

import numpy as np
import pytest

from lakm_scale import StoreError
from lakm_scale.io import direct_io
from lakm_scale.store import chunked_array
from lakm_scale.store.chunked_array import ChunkedArray
from lakm_scale.store.row_ranges import read_row_ranges

VALUES = np.random.default_rng(0).integers(256, size=(20_500, 9), dtype=np.uint8)


def evict_page_cache(array):
    for index in range(array.n_chunks):
        with open(array.get_chunk_path(index), "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def array(tmp_path):
    array = ChunkedArray(tmp_path, VALUES.shape, VALUES.dtype, 1000, exceeds_page_cache=True)
    array.write_all(VALUES)
    if not hasattr(os, "O_DIRECT") or direct_io.read_direct(array.get_chunk_path(0), array.chunk_bytes) is None:
        pytest.skip("The temporary directory does not support direct I/O.")
    evict_page_cache(array)
    if not direct_io.is_uncached(array.get_chunk_path(1)):
        pytest.skip("The temporary directory is kept in memory.")
    return array


def test_direct_reads_bypass_the_cache_and_views_keep_their_buffers(array):
    views = [chunk[1:] for chunk in array.iter_chunks()]
    for index, view in enumerate(views):
        np.testing.assert_array_equal(view, VALUES[1000 * index :][1:1000])
    assert direct_io.is_uncached(array.get_chunk_path(20))


def test_buffer_pool_reuses_buffers_and_frees_them_when_dropped(array):
    pool = direct_io.get_buffer_pool()
    assert sum(map(len, array.iter_chunks())) == len(VALUES)
    buffers = list(map(weakref.ref, pool))
    assert 0 < len(buffers) < array.n_chunks / 2
    del pool
    assert all(buffer() is None for buffer in buffers)


def test_buffer_pool_is_cleared_before_chunks_are_mapped(array):
    pool = direct_io.get_buffer_pool()
    assert sum(map(len, array.iter_chunks())) == len(VALUES) and pool
    array[:]
    assert len(next(array.iter_chunks())) == 1000 and not pool


@pytest.mark.parametrize("is_uncached", [True, False])
def test_range_reads_leave_the_page_cache_unchanged(array, is_uncached):
    if not is_uncached:
        array[:]
    ((rows, values),) = read_row_ranges(array, np.array([[5010, 5990]]))
    np.testing.assert_array_equal(values, VALUES[rows])
    assert direct_io.is_uncached(array.get_chunk_path(5)) == is_uncached


def test_cached_chunks_are_mapped(array, monkeypatch):
    array[:]
    monkeypatch.setattr(chunked_array, "read_direct", None)
    np.testing.assert_array_equal(np.concatenate(list(array.iter_chunks())), VALUES)


@pytest.mark.parametrize("read_seconds", [1, 3])
def test_direct_reads_stop_when_the_disk_is_the_bottleneck(array, monkeypatch, read_seconds):
    clock = iter(np.cumsum([2, read_seconds] * 50))  # the caller computes for 2 s on each chunk
    monkeypatch.setattr(direct_io, "perf_counter", lambda: next(clock))
    cacheable_array = ChunkedArray(array.path, array.shape, array.dtype, array.chunk_rows)
    np.testing.assert_array_equal(np.concatenate(list(cacheable_array.iter_chunks())), VALUES)
    assert direct_io.is_uncached(array.get_chunk_path(20)) == (read_seconds == 1)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data + b"\0", lambda data: data[::-1], None])
def test_direct_read_of_a_damaged_chunk_names_it(array, damage):
    chunk = array.get_chunk_path(5)
    if damage is None:
        chunk.unlink()
    else:
        chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(StoreError, match=r"c\.5\.0 is (missing|damaged)"):
        list(array.iter_chunks())
