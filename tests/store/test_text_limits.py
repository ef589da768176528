"""Segments and blocks are bounded by the bytes of their text, whatever the first rows suggest."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

from lakm_scale import LearningAugmentedKMeans, convert, export
from lakm_scale.conversion import tasks
from lakm_scale.formats.reader import ReadOptions, RowBatch, rebatch
from lakm_scale.formats.tabular.parquet_table import ParquetTable
from lakm_scale.formats.tabular.table import ColumnRoles
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.prefetch import READ_BLOCK_BYTES
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.store.ids import StoredIds

ID_LENGTH = 2000
MEMORY_LIMIT = 4_000_000
IDS = [f"{index:x>{8 if index < 1500 else ID_LENGTH}}" for index in range(4500)]
ROWS = pd.DataFrame({"id": IDS, "x": np.arange(len(IDS)) / 2, "label": np.arange(len(IDS)) % 3})
OPTIONS = {"id_column": "id", "label_column": "label", "memory_limit": MEMORY_LIMIT}


def write_rows(directory, suffix):
    path = directory / f"rows.{suffix}"
    getattr(ROWS, f"to_{suffix}")(path, index=False)
    return path


def assert_bounded_and_complete(store):
    assert max(segment.entry.id_bytes for segment in store.segments) <= MEMORY_LIMIT // 8
    assert StoredIds(store.segments).take(np.arange(len(store))).to_pylist() == IDS
    points = [segment.points[:][np.argsort(segment.positions[:]), 0] for segment in store.segments]
    np.testing.assert_array_equal(np.concatenate(points), ROWS["x"])


@pytest.mark.parametrize("block_rows", [1, 3, 4, 12])
def test_batch_boundaries_do_not_depend_on_blocks(block_rows):
    ids = pa.array(["a" * length for length in [1, 1, 1, 1, 4, 5, 30, 4, 4, 0, 0, 1]])
    labels = pa.array([None] * 5 + ["b"] + [None] * 6)
    rows = RowBatch(np.arange(12)[:, None], labels, ids)
    blocks = [rows.slice_rows(start, start + block_rows) for start in range(0, 12, block_rows)]
    batches = list(rebatch(blocks, batch_rows=4, max_text_bytes=10))
    assert [batch.points[:, 0].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5], [6], [7, 8, 9, 10], [11]]
    assert pa.concat_arrays([batch.ids for batch in batches]) == ids


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_ids_that_grow_after_the_sample_shorten_the_segments(tmp_path, suffix):
    store = convert(write_rows(tmp_path, suffix), tmp_path / "store", **OPTIONS)
    assert_bounded_and_complete(store)
    assert_bounded_and_complete(convert(store, tmp_path / "copy", memory_limit=MEMORY_LIMIT))


def test_shortened_segments_are_resumed(tmp_path, monkeypatch):
    write_segment = tasks.write_segment
    starts = []

    def write_or_interrupt(path, batch, origin, *arguments, **options):
        if origin.row_in_shard > 3000 and is_interrupted:
            raise KeyboardInterrupt
        starts.append(origin.row_in_shard)
        return write_segment(path, batch, origin, *arguments, **options)

    monkeypatch.setattr(tasks, "write_segment", write_or_interrupt)
    source = write_rows(tmp_path, "csv")
    is_interrupted = True
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "store", **OPTIONS)
    assert len(starts) > 2
    is_interrupted = False
    store = convert(source, tmp_path / "store", **OPTIONS)
    assert_bounded_and_complete(store)
    assert sorted(starts) == [segment.entry.row_in_shard for segment in store.segments]


def test_parquet_blocks_are_sized_from_the_column_chunks(tmp_path):
    path = str(tmp_path / "rows.parquet")
    ROWS.to_parquet(path, row_group_size=1500)
    table = ParquetTable(InputFile(path, path, ScratchSpace()))
    sizes = [block.ids.nbytes for block in table.iter_blocks(ColumnRoles((1,), None, 0), ReadOptions(), 1)]
    assert READ_BLOCK_BYTES / 2 < max(sizes) <= READ_BLOCK_BYTES


def test_exported_zarr_chunks_are_bounded_by_id_bytes(tmp_path):
    store = convert(ROWS, tmp_path / "store", **OPTIONS)
    LearningAugmentedKMeans(3).fit(store).save(tmp_path / "model")
    export(tmp_path / "model", labels=tmp_path / "labels.zarr")
    ids = zarr.open_group(tmp_path / "labels.zarr")["id"]
    assert ids.chunks[0] * ID_LENGTH <= 4 * 2**20
    assert ids[:].tolist() == IDS
