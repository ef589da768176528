"""Directories, globs and archives yield exactly the files that hold the current rows, or are refused."""

import io
import re
import shutil
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakm_scale import InputError
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions

POINTS = np.random.default_rng(0).random((12, 3))
TABLE_LOGS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-5f2c.metadata.json",
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def upload_directory(tmp_path):
    """Copy the working directory to the memory file system, and return its URL there."""
    memory = fsspec.filesystem("memory")
    root = f"memory://{tmp_path.name}"

    def upload_files():
        memory.pipe({f"{root}/{path}": path.read_bytes() for path in Path().rglob("*") if path.is_file()})
        return root

    yield upload_files
    if memory.exists(root):
        memory.rm(root, recursive=True)


def write_file(path, data=b""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def encode_parquet(points):
    pq.write_table(pa.table({"embedding": list(points)}), buffer := io.BytesIO())
    return buffer.getvalue()


def write_shards(*paths):
    for path, points in zip(paths, np.array_split(POINTS, len(paths)), strict=True):
        write_file(path, encode_parquet(points))


def read_points(source, **options):
    readers = open_readers(source, ReadOptions(**options))
    return np.concatenate([batch.points for reader in readers for batch in reader.iter_batches(100)])


@pytest.mark.parametrize("table_format", TABLE_LOGS)
def test_table_with_a_log_is_refused_however_it_is_named(table_format, upload_directory):
    paths = ["table/data/day=1/part-0.parquet", "table/data/day=1/part-1.parquet"]
    write_shards(*paths)
    write_file(f"table/{TABLE_LOGS[table_format]}")
    url = upload_directory()
    archives = [shutil.make_archive("archive", kind, ".", "table") for kind in ("zip", "tar")]
    Path("link").symlink_to("table/data")
    sources = ["table", "table/data/day=1", "table/**/*.parquet", "link", paths, f"{url}/table/data", *archives]
    for source in sources:
        with pytest.raises(InputError, match=f"part-0.parquet belongs to an? {table_format} table.*--ignore-table-log"):
            read_points(source)
        np.testing.assert_array_equal(read_points(source, ignore_table_log=True), POINTS)


def test_unrelated_metadata_and_sibling_tables_are_not_logs():
    write_shards("plain/part-0.parquet")
    write_file("plain/metadata/schema.json")
    write_file(f"table/{TABLE_LOGS['Delta Lake']}")
    np.testing.assert_array_equal(read_points("plain"), POINTS)


@pytest.mark.parametrize("source", ["dataset", "dataset.zip", "dataset.tar"])
def test_split_directories_are_refused_with_a_pattern_for_one_split(source):
    write_shards("dataset/train/0000.parquet", "dataset/train/0001.parquet")
    write_shards("dataset/test/0000.parquet")
    for kind in ("zip", "tar"):
        shutil.make_archive("dataset", kind, "dataset")
    with pytest.raises(InputError, match=r"test/0000\.parquet, .*train/0000\.parquet") as caught:
        read_points(source)
    pattern = re.search(r"such as '(.*)'", str(caught.value))[1]
    points = read_points(pattern) if source == "dataset" else read_points(source, member=pattern)
    np.testing.assert_array_equal(points, POINTS)
    assert len(read_points("dataset/*/*.parquet")) == 2 * len(POINTS)


@pytest.mark.parametrize("directories", [("kind=cat", "kind=dog"), ("2026/12", "2027/01"), ("_day=1", "_day=2")])
def test_partition_and_numbered_directories_are_shards(directories):
    write_shards(*(f"dataset/{directory}/part-0.parquet" for directory in directories))
    for source in ("dataset", "dataset/**/*.parquet"):
        np.testing.assert_array_equal(read_points(source), POINTS)


def test_npz_members_are_concatenated_only_on_request():
    np.savez("layers.npz", POINTS[:5], POINTS[5:])
    with pytest.raises(InputError, match=r"2 arrays: arr_0\.npy, arr_1\.npy.*--member"):
        read_points("layers.npz")
    np.testing.assert_array_equal(read_points("layers.npz", member="arr_1"), POINTS[5:])
    np.testing.assert_array_equal(read_points("layers.npz", member="*"), POINTS)


@pytest.mark.parametrize("is_remote", [False, True])
def test_wildcards_skip_hidden_directories(is_remote, upload_directory):
    write_shards("_out/part-0.parquet", "_out/part-1.parquet")
    for directory in ("_temporary/0", ".spark-staging-1"):
        write_file(f"_out/{directory}/part-0.parquet", encode_parquet(-POINTS))
    for name in ("_SUCCESS", "_committed_7", ".part-0.parquet.crc"):
        write_file(f"_out/{name}")
    root = upload_directory() if is_remote else "."
    for pattern in ("**/*.parquet", "*"):
        np.testing.assert_array_equal(read_points(f"{root}/_out/{pattern}"), POINTS)
    np.testing.assert_array_equal(read_points(f"{root}/_out/_temporary/*/*.parquet"), -POINTS)


def test_work_directory_is_never_read_through_glob_or_member_pattern():
    write_shards("out/part-0.parquet")
    write_shards("out/_temporary/part-0.parquet")
    with pytest.raises(InputError, match=r"_temporary/part-0\.parquet is uncommitted.*quote the glob"):
        read_points(sorted(Path("out").rglob("*.parquet")))
    np.testing.assert_array_equal(read_points(shutil.make_archive("out", "zip", "out"), member="*.parquet"), POINTS)


@pytest.mark.parametrize("names", [("000000_0", "000001_0"), ("part.0", "part.1"), ("0.c000.snappy", "1.c000.snappy")])
def test_suffixless_parquet_files_are_read(names, upload_directory):
    write_shards(*(f"table/{name}" for name in names))
    write_file("table/NOTES", b"text")
    url = upload_directory()
    archives = [shutil.make_archive("archive", kind, "table") for kind in ("zip", "tar")]
    for source in ("table", "table/*[0-9]*", f"{url}/table", *archives):
        np.testing.assert_array_equal(read_points(source), POINTS)


@pytest.mark.parametrize(
    ("first_name", "data", "message"),
    [
        ("part-0.parquet", encode_parquet(POINTS), "different files: part-0.parquet, part-1"),
        ("part-0.parquet", b"", "different files: part-0.parquet, part-1"),
        ("part-0", b"", "part-1: its suffix names no format"),
    ],
    ids=["mixed suffixes", "empty with a suffixed shard", "empty"],
)
def test_suffixless_shard_is_never_skipped(first_name, data, message):
    write_shards(f"table/{first_name}")
    write_file("table/part-1", data)
    with pytest.raises(InputError, match=message):
        read_points("table")


def write_tar(*entries):
    """Each entry is a name and an array, or a name, a link type and a target."""
    with tarfile.open("shards.tar", "w") as archive:
        for name, *content in entries:
            entry = tarfile.TarInfo(name)
            buffer = io.BytesIO()
            if len(content) == 1:
                np.save(buffer, content[0])
                entry.size = buffer.tell()
            else:
                entry.type, entry.linkname = content
            archive.addfile(entry, io.BytesIO(buffer.getvalue()))


def test_tar_links_are_read_as_their_targets():
    write_tar(
        ("./data/part0.npy", POINTS[:4]),
        ("./data/part1.npy", tarfile.LNKTYPE, "./data/part0.npy"),
        ("./data/part2.npy", tarfile.SYMTYPE, "../.blobs/latest"),
        ("./.blobs/latest", tarfile.SYMTYPE, "content"),
        ("./.blobs/content", POINTS[4:]),
        ("./current.npy", tarfile.SYMTYPE, "data"),
    )
    np.testing.assert_array_equal(read_points("shards.tar"), np.concatenate([POINTS[:4], POINTS]))
    np.testing.assert_array_equal(read_points("shards.tar", member="part1"), POINTS[:4])


@pytest.mark.parametrize("target", ["../outside.npy", "part1.npy"])
def test_tar_link_without_a_target_is_refused(target):
    write_tar(("part0.npy", POINTS), ("part1.npy", tarfile.SYMTYPE, target))
    with pytest.raises(InputError, match=f"part1.npy is a link to {target}.*--dereference"):
        read_points("shards.tar")


def test_updated_tar_member_is_read_once():
    write_tar(("part0.npy", -POINTS), ("part0.npy", POINTS))
    np.testing.assert_array_equal(read_points("shards.tar"), POINTS)
