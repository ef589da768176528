"""Labels, models and tables on a real S3 server."""

import io
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import zarr
from support import s3
from support.stores import read_file_tree

from lakm_scale import InputError, LearningAugmentedKMeans, convert, export, load_model
from lakm_scale.io.atomic_output import open_atomic_file, open_output_transaction
from lakm_scale.io.locations import resolve_location, write_atomically
from lakm_scale.io.transactions import lease

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=600)
    rows = pd.DataFrame({"id": [f"r{i}" for i in range(600)], "x": rng.random(600) + 5 * labels, "label": labels})
    return convert(rows, tmp_path_factory.mktemp("rows") / "store", id_column="id", label_column="label")


def fit_store(store, n_clusters=3, **options):
    return LearningAugmentedKMeans(n_clusters, random_state=0).fit(store, **options)


def test_labels_on_s3_equal_local_labels(store, bucket, tmp_path):
    local_model = fit_store(store, labels_out=tmp_path / "labels")
    s3_model = fit_store(store, labels_out=bucket / "labels")
    assert read_file_tree(bucket) == read_file_tree(tmp_path)
    np.testing.assert_array_equal(s3_model.labels_.compute(), local_model.labels_.compute())
    zarr_array = zarr.open_array(bucket.storage.get_zarr_store(f"{bucket.key}/labels"), mode="r")
    np.testing.assert_array_equal(zarr_array[:], local_model.labels_.compute())
    assert s3.SECRET.encode() not in pickle.dumps(s3_model)


def test_model_is_saved_replaced_loaded_and_exported(store, bucket, s3_options, tmp_path):
    fit_store(store).save(bucket / "model")
    model = fit_store(store, 2)
    with pytest.raises(InputError, match="already exists"):
        model.save(bucket / "model")
    model.save(bucket / "model", overwrite=True)
    model.save(tmp_path / "model")
    for centers, labels in (("c.npy", "l.parquet"), ("c.fvecs", "l.npy"), ("c.csv", "l.zarr")):
        for root in (bucket, tmp_path):
            paths = {"centers": f"{root}/{centers}", "labels": f"{root}/{labels}"}
            export(f"{root}/model", **paths, storage_options=s3_options)
    assert read_file_tree(bucket) == read_file_tree(tmp_path)
    loaded = load_model(f"{bucket}/model", storage_options=s3_options)
    np.testing.assert_array_equal(loaded.labels_.compute(), model.labels_.compute())
    np.testing.assert_array_equal(np.load(io.BytesIO((bucket / "c.npy").read_bytes())), model.cluster_centers_)


def test_overwrite_never_replaces_foreign_objects(store, bucket):
    write_atomically(bucket / "model/thesis.tex", b"mine")
    with pytest.raises(InputError, match="was not modified"):
        fit_store(store).save(bucket / "model", overwrite=True)
    assert read_file_tree(bucket) == {"model/thesis.tex": b"mine"}


@pytest.mark.parametrize("failing_prefix", [".model.partial/", "model/labels.zarr/c.0", "model/report.json"])
def test_failed_overwrite_leaves_the_old_or_a_recoverable_new_model(store, bucket, proxy, tmp_path, failing_prefix):
    old_model = fit_store(store)
    new_model = fit_store(store, 2)
    old_model.save(bucket / "model")
    request_prefix = f"/{bucket.key}/{failing_prefix}"
    proxy.fault = lambda method, path: (
        403 if method == "PUT" and path.startswith(request_prefix) and "lock" not in path else None
    )
    with pytest.raises(InputError, match="cannot be written"):
        new_model.save(resolve_location(f"{bucket}/model", proxy.options), overwrite=True)
    expected = old_model if failing_prefix == ".model.partial/" else new_model
    np.testing.assert_array_equal(load_model(bucket / "model").labels_.compute(), expected.labels_.compute())
    if failing_prefix != ".model.partial/":
        with open_output_transaction(bucket / "model", "saved model"):
            pass
    expected.save(tmp_path / "model")
    assert read_file_tree(bucket) == read_file_tree(tmp_path)


def test_second_writer_is_rejected(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 5)
    with open_atomic_file(bucket / "file", False) as stream:
        with pytest.raises(InputError, match="Another process"), open_atomic_file(bucket / "file", True):
            pass
        stream.write(b"first")
    assert read_file_tree(bucket) == {"file": b"first"}


def test_stalled_writer_cannot_overwrite_its_successor(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(lease.Lease, "_renew_periodically", lambda self: None)
    with pytest.raises(InputError, match="took over"), open_atomic_file(bucket / "file", True) as stalled:
        with open_atomic_file(bucket / "file", True) as stream:
            stream.write(b"second")
        stalled.write(b"first")
    assert (bucket / "file").read_bytes() == b"second"


def test_lease_survives_a_lost_response(bucket, proxy):
    first_put = threading.Semaphore(1)
    proxy.fault = lambda method, path: "lost" if method == "PUT" and first_put.acquire(blocking=False) else None
    with open_atomic_file(resolve_location(f"{bucket}/file", proxy.options), False) as stream:
        stream.write(b"complete")
    assert read_file_tree(bucket) == {"file": b"complete"}


def test_server_without_conditional_writes_is_rejected(bucket, proxy):
    put_faults = iter([None, 200])
    proxy.fault = lambda method, path: next(put_faults) if method == "PUT" else None
    with (
        pytest.raises(InputError, match="ignores conditional writes"),
        open_output_transaction(resolve_location(f"{bucket}/a", proxy.options), ""),
    ):
        pass
    assert not read_file_tree(bucket)


@pytest.mark.parametrize(
    ("url", "option_overrides", "message"),
    [
        ("{bucket}/model", {"secret": "wrong-SECRET"}, "model.*cannot be written.*storage_options"),
        ("{bucket}/model", {"token": "two\nSECRET lines"}, "cannot be written"),
        ("{bucket}-not/model", {}, "bucket does not exist"),
        ("{bucket}", {}, "entire bucket"),
        ("{bucket}/a/../b", {}, "must look like"),
        ("s3://me:SEC/RET@bucket/model", {}, "cannot hold credentials"),
        ("memory://me:SECRET@model", {}, "local path or an s3:// URL"),
    ],
)
def test_invalid_url_or_credentials_are_reported_without_secrets(
    store, bucket, s3_options, url, option_overrides, message
):
    with pytest.raises(InputError, match=message) as caught:
        fit_store(store).save(resolve_location(url.format(bucket=bucket), s3_options | option_overrides))
    assert "SEC" not in str(caught.value)
