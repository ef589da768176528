"""A new format takes one declaration and one registration, and a listing is opened without listing again."""

import gzip
import json
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError
from lakm_scale.formats import registry
from lakm_scale.formats.arrays import ArrayStream
from lakm_scale.formats.discovery.listing import list_point_files
from lakm_scale.formats.file_format import FileFormat, ObjectFormat
from lakm_scale.formats.opening import open_file_readers
from lakm_scale.formats.reader import ReadOptions

POINTS = np.random.default_rng(0).random((12, 3))
LABELS = np.arange(12) % 3


def iter_json_rows(file, encoding):
    with file.open() as stream:
        for line in stream:
            yield np.array([json.loads(line.decode(encoding))], np.float64)


def open_json_rows(file, request):
    iter_blocks = partial(iter_json_rows, file, request.options.encoding or "utf-8")
    first_block, *_ = iter_blocks()
    return ArrayStream((None, *first_block.shape[1:]), first_block.dtype, iter_blocks)


JSON_ROWS_FORMAT = FileFormat(name="rows", suffixes=("rows",), open=open_json_rows, magic=b"[", options=("encoding",))


def write_json_rows(path, values):
    data = "\n".join(map(json.dumps, values.tolist())).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def test_registered_file_format_is_read_from_every_kind_of_source(tmp_path, monkeypatch):
    directory = tmp_path / "shards"
    directory.mkdir()
    write_json_rows(directory / "part0.rows", POINTS[:5])
    write_json_rows(directory / "part1.rows.gz", POINTS[5:])
    labels = write_json_rows(tmp_path / "labels.rows", LABELS)
    with pytest.raises(InputError, match="no file of a known format"):
        convert_to_store(directory, tmp_path)

    monkeypatch.setattr(registry, "FILE_FORMATS", (*registry.FILE_FORMATS, JSON_ROWS_FORMAT))
    archive = shutil.make_archive(tmp_path / "archive", "tar", directory)
    for source in (directory, directory / "part*", archive, write_json_rows(tmp_path / "suffixless", POINTS)):
        assert_store_contains(convert_to_store(source, tmp_path, labels=labels), POINTS, LABELS)
    misnamed = write_json_rows(tmp_path / "points.txt", POINTS)
    assert_store_contains(convert_to_store(misnamed, tmp_path, format="rows", encoding="ascii"), POINTS)
    for option in ({"delimiter": ";"}, {"member": "train"}):
        with pytest.raises(InputError, match=r"does not apply to .*part0\.rows"):
            convert_to_store(directory, tmp_path, **option)


def test_registered_object_format_is_read(tmp_path, monkeypatch):
    object_format = ObjectFormat(
        matches=lambda source: hasattr(source, "vectors"), open=lambda source, *_: source.vectors
    )
    monkeypatch.setattr(registry, "OBJECT_FORMATS", (object_format, *registry.OBJECT_FORMATS))
    assert_store_contains(convert_to_store(SimpleNamespace(vectors=POINTS), tmp_path), POINTS)


def test_registered_suffixes_are_unique():
    suffixes = registry.list_suffixes()
    assert len(set(suffixes)) == len(suffixes)


def test_format_option_names_an_archive_without_a_suffix(tmp_path):
    with open(tmp_path / "download", "wb") as file:
        np.savez(file, POINTS)
    assert_store_contains(convert_to_store(tmp_path / "download", tmp_path, format="npz"), POINTS)


def test_open_file_readers_ignores_files_added_after_the_listing(tmp_path):
    np.save(tmp_path / "part0.npy", POINTS)
    listing = list_point_files(tmp_path, ReadOptions())
    np.save(tmp_path / "part1.npy", POINTS)
    assert [reader.name for reader in open_file_readers(listing, ReadOptions())] == [str(tmp_path / "part0.npy")]


def test_registry_imports_no_format_library():
    code = "import sys, lakm_scale.formats.labels.opening; print({'pyarrow', 'h5py', 'zarr', 'dask'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
