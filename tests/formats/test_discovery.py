"""Globs, directories, URLs, archives and label files; and the paper's data sets, laid out as they are published."""

import gc
import gzip
import http.server
import importlib.resources
import io
import tarfile
import threading
import zipfile
from functools import partial

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.datasets import load_digits
from support.stores import assert_store_contains, convert_to_store, encode_bin, encode_vecs, read_file_tree

from lakm_scale import InputError
from lakm_scale.formats import arrays
from lakm_scale.formats.labels.opening import open_metadata_column
from lakm_scale.formats.text import text_file

RNG = np.random.default_rng(0)
POINTS = RNG.integers(256, size=(36, 8), dtype=np.uint8)
LABELS = RNG.integers(-1, 4, 36)
TEXT_LABELS = np.array(["big cat", "dog", "élan", "7 up", "ant"])[LABELS]


def write_tar(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


@pytest.fixture
def shards(tmp_path):
    directory = tmp_path / "in [1]"
    directory.mkdir()
    for index in range(12):
        np.save(directory / f"part{index}.npy", POINTS[3 * index :][:3])
        np.save(tmp_path / f"labels{index}.npy", LABELS[3 * index :][:3])
    return directory


def test_shards_are_read_in_natural_order(shards, tmp_path):
    names = [f"part{index}.npy" for index in range(12)]
    for source in (shards, tmp_path / "in*/part*.npy", [shards / name for name in names], f"file://{shards}"):
        store = convert_to_store(source, tmp_path, labels=tmp_path / "labels*.npy")
        assert_store_contains(store, POINTS, LABELS)
        assert store.info()["shards"] == names
    assert_store_contains(
        convert_to_store(shards, tmp_path, labels=LABELS, max_rows=10, shard_order="natural"), POINTS[:10], LABELS[:10]
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_counts_are_checked_for_each_shard(shards, tmp_path, streamed):
    np.save(tmp_path / "labels4.npy", LABELS[:4])
    np.save(tmp_path / "labels5.npy", LABELS[:2])
    for path in [*shards.iterdir()] * streamed:
        path.with_suffix(".bvecs.gz").write_bytes(gzip.compress(encode_vecs(np.load(path))))
        path.unlink()
    with pytest.raises(InputError, match=r"labels4.npy has 4 values, but .*part4.* has 3 rows"):
        convert_to_store(shards, tmp_path, labels=tmp_path / "labels*.npy")


def test_directory_with_several_name_templates_is_refused(shards, tmp_path):
    np.save(shards / "queries.npy", POINTS)
    with pytest.raises(InputError, match=r"different files: part0\.npy, queries\.npy"):
        convert_to_store(shards, tmp_path)


def test_shards_with_different_dtypes_require_dtype_option(shards, tmp_path):
    np.save(shards / "part3.npy", POINTS[9:12].astype("f4"))
    with pytest.raises(InputError, match=r"part3.npy has 8 float32 features.*--dtype"):
        convert_to_store(shards, tmp_path)
    assert_store_contains(convert_to_store(shards, tmp_path, dtype="uint8"), POINTS)


def test_points_and_labels_are_read_from_urls(shards, tmp_path):
    memory = fsspec.filesystem("memory")
    root = f"memory://{tmp_path.name}"
    for path in shards.iterdir():
        memory.pipe(f"{root}/in/{path.name}", path.read_bytes())
    memory.pipe(f"{root}/labels.csv.gz", gzip.compress("\n".join(TEXT_LABELS).encode()))
    for source in (f"{root}/in", f"{root}/in/part*.npy"):
        assert_store_contains(
            convert_to_store(source, tmp_path, labels=f"{root}/labels.csv.gz", shard_order="natural"),
            POINTS,
            TEXT_LABELS,
        )
    memory.rm(root, recursive=True)


@pytest.mark.parametrize("url", ["memory://me:SECRET@nowhere/a.npy?token=SECRET", "nosuch://me:SECRET@host/a.npy"])
def test_error_messages_omit_url_credentials(tmp_path, url):
    with pytest.raises(InputError, match=r"a\.npy") as caught:
        convert_to_store(url, tmp_path)
    assert "SECRET" not in str(caught.value)


def test_signed_http_url_is_read_and_redacted(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith("=SECRET") else self.send_error(403)

        def log_message(self, *arguments):
            pass

    (tmp_path / "a.bvecs.gz").write_bytes(gzip.compress(encode_vecs(POINTS)))
    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.bvecs.gz?token="
        try:
            store = convert_to_store(url + "SECRET", tmp_path)
            with pytest.raises(InputError, match=r"a\.bvecs\.gz cannot be read") as caught:
                convert_to_store(url + "SECRET2", tmp_path)
        finally:
            server.shutdown()
    assert_store_contains(store, POINTS)
    assert "SECRET" not in f"{caught.value}{read_file_tree(store.path)}"


def test_points_and_labels_are_read_from_npz_members(tmp_path):
    np.savez_compressed(tmp_path / "data.npz", X=POINTS, y=LABELS)
    assert_store_contains(
        convert_to_store(tmp_path / "data.npz", tmp_path, member="X", labels=f"{tmp_path}/data.npz#y"), POINTS, LABELS
    )


def test_sift_archive_requires_member_option(tmp_path):
    members = {
        f"sift/sift_{name}.fvecs": encode_vecs(POINTS.astype("f4") + n) for n, name in enumerate(["base", "learn"])
    }
    path = write_tar(
        tmp_path / "sift.tar.gz", members | {"sift/sift_groundtruth.ivecs": encode_vecs(POINTS.astype("i4"))}
    )
    for member, message in ((None, r"sift_base.*sift_learn.*--member"), ("query", "no member 'query'")):
        with pytest.raises(InputError, match=message):
            convert_to_store(path, tmp_path, member=member)
    assert_store_contains(convert_to_store(path, tmp_path, member="sift_base.fvecs", dtype="uint8"), POINTS)
    assert sorted(item.name for item in tmp_path.iterdir()) == ["converted.zarr", "sift.tar.gz"]


@pytest.mark.parametrize("corruption", ["cut", "header"])
def test_tar_file_never_loses_members_silently(tmp_path, corruption):
    data = gzip.decompress(
        write_tar(tmp_path / "a.tgz", {f"{n}.u8bin": encode_bin(POINTS) for n in range(3)}).read_bytes()
    )
    (tmp_path / "a.tar").write_bytes(data[:1024] if corruption == "cut" else data[:1024] + b"x" + data[1025:])
    with pytest.raises(InputError, match="damaged"):
        convert_to_store(tmp_path / "a.tar", tmp_path)


def test_scikit_learn_digits_csv_is_converted(tmp_path):
    path = importlib.resources.files("sklearn.datasets.data") / "digits.csv.gz"
    points, classes = load_digits(return_X_y=True)
    assert_store_contains(
        convert_to_store(path, tmp_path, label_column="64", dtype="uint8"), points.astype("u1"), classes
    )


def test_higgs_archive_requires_label_column(tmp_path):
    points = RNG.normal(size=(50, 28)).astype("f4")
    classes = RNG.integers(2, size=50)
    np.savetxt(tmp_path / "HIGGS.csv.gz", np.column_stack([classes, points]), delimiter=",")
    with zipfile.ZipFile(path := tmp_path / "higgs.zip", "w") as archive:
        archive.write(tmp_path / "HIGGS.csv.gz", "HIGGS.csv.gz")
        archive.writestr("__MACOSX/._HIGGS.csv.gz", "")
    assert_store_contains(convert_to_store(path, tmp_path, label_column="0", dtype="float32"), points, classes)
    with pytest.raises(InputError, match="column 0 looks like a class"):
        convert_to_store(path, tmp_path, labels=classes)


@pytest.mark.parametrize("separators", [("\t", "\t"), ("\t", " "), (" ", "  ")])
def test_kdd_phy_archive_is_converted_with_either_separator(tmp_path, separators):
    points = RNG.normal(size=(20, 78)).round(5) * (RNG.random(78) < 0.7)
    classes = RNG.integers(2, size=20)

    def encode_rows(labels):
        rows = (separators[1].join(f"{value:g}" for value in row) for row in points)
        return "".join(
            f"{n + 1}{separators[0]}{labels[n]}{separators[0]}{row}{separators[1]}\n" for n, row in enumerate(rows)
        ).encode()

    path = write_tar(
        tmp_path / "data_kddcup04.tar.gz",
        {"phy_train.dat": encode_rows(classes), "phy_test.dat": encode_rows("?" * 20)},
    )
    points = np.array([[float(f"{value:g}") for value in row] for row in points])
    for member, labels in (("phy_train.dat", classes), ("phy_test.dat", None)):
        assert_store_contains(
            convert_to_store(path, tmp_path, member=member, id_column=0, label_column=1), points, labels, range(1, 21)
        )
        assert_store_contains(
            convert_to_store(path, tmp_path, member=member, columns="2-51", max_rows=9), points[:9, :50]
        )


def test_cifar_10_batches_are_converted_with_their_labels(tmp_path):
    records = RNG.integers(256, size=(3, 5, 3073), dtype=np.uint8)
    records[..., 0] %= 10
    names = ["data_batch_2.bin", "test_batch.bin", "data_batch_1.bin"]
    members = dict(zip(names, map(bytes, records), strict=True)) | {"batches.meta.txt": b"cat\n", "readme.html": b""}
    path = write_tar(tmp_path / "cifar-10-binary.tar.gz", {f"cifar-10-batches-bin/{k}": v for k, v in members.items()})
    train = np.concatenate(records[[2, 0]])
    assert_store_contains(convert_to_store(path, tmp_path, member="data_batch_*"), train[:, 1:], train[:, 0])
    assert_store_contains(
        convert_to_store(path, tmp_path, member="test_batch.bin", labels=range(5)), records[1, :, 1:], range(5)
    )
    assert_store_contains(
        convert_to_store(path, tmp_path, member="test_batch.bin", drop_columns=5),
        np.delete(records[1], [0, 5], 1),
        records[1, :, 0],
    )


def write_hdf5(path, labels):
    with h5py.File(path, "w") as file:
        file["train"] = POINTS
        file["labels"] = labels.astype(object) if labels.dtype.kind == "U" else labels


LABEL_WRITERS = {
    "y.npy": np.save,
    "y.txt": lambda path, labels: path.write_text("\n".join(map(str, labels)), encoding="utf-8"),
    "y.csv": lambda path, labels: pd.DataFrame({"label": labels}).to_csv(path, index=False),
    "indexed.csv.gz": lambda path, labels: pd.DataFrame({"animal": labels}).to_csv(path),
    "ids.tsv": lambda path, labels: pd.DataFrame({"id": TEXT_LABELS, "cluster": labels}).to_csv(
        path, sep="\t", index=False
    ),
    "y.csv#animal": lambda path, labels: pd.DataFrame({"animal": labels, "size": TEXT_LABELS}).to_csv(
        path, index=False
    ),
    "y.parquet": lambda path, labels: pd.DataFrame({"score": 0.5, "prediction": labels}).to_parquet(path),
    "y.h5": write_hdf5,
    "y.zarr": lambda path, labels: zarr.create_array(
        path, data=labels.astype("T" if labels is TEXT_LABELS else int), chunks=(5,)
    ),
}
NUMBER_WRITERS = {
    "y.ivecs": lambda path, labels: path.write_bytes(encode_vecs(labels.astype("i4")[:, None])),
    "y.ibin": lambda path, labels: path.write_bytes(encode_bin(labels.astype("i4")[:, None])),
    "y.ibin.gz": lambda path, labels: path.write_bytes(gzip.compress(encode_bin(labels.astype("i4")[:, None]))),
    "savetxt.txt": np.savetxt,
    "pairs.npy#1": lambda path, labels: np.save(path, np.column_stack([labels * 0, labels])),
}


@pytest.mark.parametrize(
    ("name", "labels"),
    [*((name, LABELS) for name in LABEL_WRITERS | NUMBER_WRITERS), *((name, TEXT_LABELS) for name in LABEL_WRITERS)],
)
def test_labels_are_read_from_a_file_of_any_format(tmp_path, monkeypatch, name, labels):
    for module in (arrays, text_file):
        monkeypatch.setattr(module, "READ_BLOCK_BYTES", 16)
    (LABEL_WRITERS | NUMBER_WRITERS)[name](tmp_path / name.split("#")[0], labels)
    assert_store_contains(convert_to_store(POINTS, tmp_path, labels=tmp_path / name), POINTS, labels)
    column = open_metadata_column(tmp_path / name, "labels")
    assert (len(column), column.read(7, 29).tolist()) == (36, labels[7:29].tolist())


@pytest.mark.parametrize("values", [[None, 2, None, 3, 2], ["a", None, "b", None, "a"], [None] * 5])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_nulls_in_label_file_are_missing_labels(tmp_path, values, suffix):
    getattr(pd.DataFrame({"label": values}), f"to_{suffix}")(tmp_path / f"y.{suffix}", index=False)
    assert_store_contains(convert_to_store(POINTS[:5], tmp_path, labels=tmp_path / f"y.{suffix}"), POINTS[:5], values)


def test_header_above_text_labels_is_never_read_as_a_label(tmp_path):
    (path := tmp_path / "y.txt").write_text("\n".join(["animal", *TEXT_LABELS]), encoding="utf-8")
    for max_rows in (None, 10):
        with pytest.raises(InputError, match=r"37 values.*FILE#animal"):
            convert_to_store(POINTS, tmp_path, labels=path, max_rows=max_rows)
    assert_store_contains(convert_to_store(POINTS, tmp_path, labels=f"{path}#animal"), POINTS, TEXT_LABELS)


def test_label_table_with_several_candidates_requires_a_selector(tmp_path):
    pd.DataFrame({"label": LABELS, "prediction": LABELS}).to_csv(tmp_path / "y.csv", index=False)
    with pytest.raises(InputError, match=r"y\.csv#prediction"):
        open_metadata_column(tmp_path / "y.csv", "labels")


def test_scratch_files_are_deleted_with_their_column(tmp_path):
    np.savetxt(tmp_path / "weights.txt", weights := RNG.random(9))
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    column = open_metadata_column(tmp_path / "weights.txt", "weights", scratch_dir=scratch)
    gc.collect()
    np.testing.assert_array_equal(column.read(0, 9), weights)
    del column
    gc.collect()
    assert not list(scratch.iterdir())
