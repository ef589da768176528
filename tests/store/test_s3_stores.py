"""Stores and inputs on a real S3 server, with and without injected faults."""

import gzip
import json
import logging
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from support import s3
from support.stores import assert_store_contains, encode_bin, encode_vecs, read_file_tree

from lakm_scale import InputError, LearningAugmentedKMeans, StoreError, convert, open_store, suspects
from lakm_scale.cli import main
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import delete_recursively, write_atomically
from lakm_scale.store.row_ranges import read_row_ranges

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=60_000)
POINTS = (RNG.integers(100, size=(60_000, 32)) + 80 * LABELS[:, None]).astype(np.uint8)


@pytest.fixture
def small_chunks(set_chunking):
    """Two segments, of 16 chunks each."""
    set_chunking(segment_bytes=960_000, min_segment_count=1, chunk_bytes=60_000)


@pytest.fixture
def store(bucket, small_chunks):
    return convert(POINTS, bucket / "store", labels=LABELS)


def fit_model(source, *labels, **options):
    return LearningAugmentedKMeans(random_state=0).fit(source, *labels, **options)


def assert_same_fit(model, other):
    np.testing.assert_array_equal(model.cluster_centers_, other.cluster_centers_)
    np.testing.assert_array_equal(model.labels_, other.labels_)
    assert model.inertia_ == other.inertia_


def test_s3_store_has_the_same_chunks_and_fit_as_a_local_store(store, bucket, s3_options, tmp_path, client):
    local = convert(POINTS, tmp_path / "store", labels=LABELS)
    assert [read_file_tree(segment.path) for segment in store.segments] == [
        read_file_tree(segment.path) for segment in local.segments
    ]
    assert store.verify() == local.verify()
    group = zarr.open_group(bucket.storage.get_zarr_store(store.location.key), mode="r")
    segment_name = group.attrs["lakm_store"]["manifest"]["segments"][1]["folder"]
    np.testing.assert_array_equal(group[f"segments/{segment_name}/points"][:], local.segments[1].points[:])
    expected = fit_model(local)
    assert_same_fit(fit_model(store.path, storage_options=s3_options), expected)
    model = LearningAugmentedKMeans(random_state=0, client=client)
    assert_same_fit(model.fit(store.path, labels_out=f"{bucket}/labels", storage_options=s3_options), expected)
    np.testing.assert_array_equal(model.predict(store.path, storage_options=s3_options), expected.labels_)
    assert suspects(store.path, storage_options=s3_options, client=client).table == suspects(local).table


def test_pass_sends_one_request_per_chunk(store, proxy):
    def count_chunk_requests(**parameters):
        proxy.requests.clear()
        model = LearningAugmentedKMeans(random_state=0, **parameters).fit(store.path, storage_options=proxy.options)
        assert len([1 for _, path, _ in proxy.requests if "/points/" not in path]) < 40
        return model.report_["passes"], Counter(size > 60_000 for _, path, size in proxy.requests if "/points/" in path)

    passes, full_reads = count_chunk_requests(method="mean")
    assert (
        full_reads.keys() == {True} and 32 * passes <= full_reads[True] <= 32 * passes + 5
    )  # a few calibrate the kernel
    passes, sampled_reads = count_chunk_requests(method="fast-sampling", sample_size=50, alpha=0.1)
    assert sampled_reads.total() <= 32 * (passes + 1) + 5


@pytest.mark.parametrize("step", [1870, 300])
def test_range_reads_send_at_most_one_request_per_chunk(store, proxy, step):
    points = open_store(store.path, storage_options=proxy.options).segments[0].points
    slices = np.arange(0, 28_000, step)[:, None] + np.array([1860, 1880])
    proxy.requests.clear()
    rows, values = map(np.concatenate, zip(*read_row_ranges(points, slices), strict=True))
    assert len(proxy.requests) <= points.n_chunks
    assert sum(size for *_, size in proxy.requests) < 960_000 * (0.9 if step == 300 else 0.3)
    assert len(rows) == 20 * len(slices)
    np.testing.assert_array_equal(values, points[:][rows])


def test_convert_reads_points_and_labels_from_s3(bucket, s3_options, proxy, tmp_path, client):
    points = POINTS[:3000]
    labels = LABELS[:3000]
    write_atomically(bucket / "base.u8bin", encode_bin(points))
    write_atomically(bucket / "base.bvecs.gz", gzip.compress(encode_vecs(points), 1))
    zarr.create_array(bucket.storage.get_zarr_store(f"{bucket.key}/base.zarr"), data=points, chunks=(500, 32))
    for shard in range(2):
        write_atomically(
            bucket / f"rows/{shard}.parquet", pd.DataFrame({"v": list(points[1500 * shard :][:1500])}).to_parquet()
        )
        with (bucket / f"labels/{shard}.npy").open("wb") as file:
            np.save(file, labels[1500 * shard :][:1500])
    for source in ("base.u8bin", "base.bvecs.gz", "base.zarr", "rows", "rows/*.parquet"):
        options = {"labels": f"{bucket}/labels/*.npy", "storage_options": {"s3": s3_options}, "overwrite": True}
        assert_store_contains(
            convert(f"{bucket}/{source}", tmp_path / "store", **options, client=client), points, labels
        )
    assert_same_fit(fit_model(f"{bucket}/base.u8bin", labels, storage_options=proxy.options), fit_model(points, labels))
    assert len(proxy.requests) < 30


def test_server_errors_short_reads_and_lost_responses_are_retried(bucket, proxy, small_chunks, tmp_path):
    write_atomically(bucket / "base.u8bin", encode_bin(POINTS))
    rng = np.random.default_rng(1)
    injected_faults = {}

    def choose_fault(method, path):
        if (method, path) in injected_faults or (rng.random() > 0.12 and not (method == "GET" and "u8bin" in path)):
            return None
        kinds = ["short"] if method == "GET" and len(injected_faults) % 3 else [500, 503, "lost"]
        return injected_faults.setdefault((method, path), kinds[len(injected_faults) % len(kinds)])

    proxy.fault = choose_fault
    store = convert(f"{bucket}/base.u8bin", f"{bucket}/store", labels=LABELS, storage_options=proxy.options)
    assert_same_fit(fit_model(store), fit_model(convert(POINTS, tmp_path / "store", labels=LABELS)))
    assert len(injected_faults) > 10 and "short" in injected_faults.values()


@pytest.mark.parametrize("failing_method", ["GET", "PUT"])
def test_conversion_resumes_after_a_persistent_error(bucket, proxy, small_chunks, failing_method):
    write_atomically(bucket / "base.u8bin", encode_bin(POINTS))
    arguments = (f"{bucket}/base.u8bin", f"{bucket}/store")
    options = {"labels": LABELS, "storage_options": proxy.options, "n_jobs": 1}

    def start_denying_requests(event):
        if event.rows:
            proxy.fault = lambda method, path: (
                403 if method == failing_method and ("u8bin" in path or "/c." in path) else None
            )

    with pytest.raises(InputError, match=r"s3://.*cannot be (read|written).*Check the URL"):
        convert(*arguments, **options, progress=start_denying_requests)
    proxy.fault = lambda method, path: None
    proxy.requests.clear()
    assert_store_contains(convert(*arguments, **options), POINTS, LABELS)
    assert sum(method == "PUT" and "/points/c." in path for method, path, _ in proxy.requests) == 16


@pytest.mark.parametrize("name", ["base.bvecs.gz", "base.parquet", "base.zarr"])
def test_denied_read_is_an_access_error(bucket, proxy, tmp_path, name):
    write_atomically(bucket / "base.bvecs.gz", gzip.compress(encode_vecs(POINTS[:50])))
    write_atomically(bucket / "base.parquet", pd.DataFrame({"v": list(POINTS[:50])}).to_parquet())
    zarr.create_array(bucket.storage.get_zarr_store(f"{bucket.key}/base.zarr"), data=POINTS[:50])

    def start_denying_requests(event):
        proxy.fault = lambda method, path: 403 if method == "GET" else None

    with pytest.raises(AccessError, match=f"{name}.* cannot be read"):  # which would keep any finished work
        convert(f"{bucket}/{name}", tmp_path / "out", storage_options=proxy.options, progress=start_denying_requests)


def test_interrupted_fit_resumes(store, bucket, monkeypatch):
    def raise_interrupt(event):
        if event.phase == "assign" and event.rows:
            raise KeyboardInterrupt

    monkeypatch.setattr("lakm_scale.execution.checkpoint.journal.MIN_CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        LearningAugmentedKMeans(random_state=0, n_jobs=1, progress=raise_interrupt).fit(
            store, labels_out=bucket / "labels"
        )
    resumed = fit_model(store, labels_out=bucket / "labels")
    assert sum(phase["resumed_tasks"] for phase in resumed.report_["phases"]) > 0
    assert_same_fit(resumed, fit_model(store))
    assert {path.name for path in bucket.iterdir()} == {"store", "labels"}


def test_damaged_chunk_is_named(store, proxy):
    chunk = store.segments[1].points.get_chunk_path(3)
    data = chunk.read_bytes()
    for damaged in (None, b"", data[:-5], data + b"\0", bytes([data[0] ^ 1]) + data[1:]):
        if damaged is None:
            delete_recursively(chunk)
        else:
            write_atomically(chunk, damaged)
        for job in (store.verify, lambda: fit_model(store)):
            with pytest.raises(StoreError, match=rf"Chunk {chunk} is (missing|damaged)"):
                job()
    write_atomically(chunk, data)
    proxy.fault = lambda method, path: "flipped" if path.endswith("c.3.0") else None
    with pytest.raises(StoreError, match="checksum"):  # even in a pass after the one that verified it
        open_store(store.path, storage_options=proxy.options).segments[1].points.read_chunk(3, verify=False)


def test_replaced_store_raises_on_read(store):
    points = store.points
    convert(POINTS[::-1], store.location, labels=LABELS, overwrite=True)
    with pytest.raises(StoreError, match="has changed"):
        fit_model(store)
    with pytest.raises(StoreError, match="is missing"):
        points.compute()


def test_commands_accept_urls_and_print_no_secret(bucket, s3_options, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, "lakm_scale")
    rows = pd.DataFrame({"id": np.arange(400) * 7, "x": POINTS[:400, 0] / 3, "label": LABELS[:400]})
    write_atomically(bucket / "rows.csv", rows.to_csv(index=False).encode())
    np.save("new.npy", np.tile(LABELS[:400], 2))
    output = ""
    for line in (
        "convert @/rows.csv @/store --id-column id --label-column label",
        "append @/rows.csv @/store --allow-duplicates --id-column id --label-column label",
        "regroup @/store --labels new.npy",
        "verify @/store",
        "info @/store",
        "fit @/store --out @/model --seed 0",
        "fit @/store --out @/model --seed 0 --init @/model --overwrite --report",
        "predict @/model @/store --out @/predicted.csv",
        "predict @/model @/store --out @/predicted.zarr",
        "suspects @/store --out @/suspects.csv --summary-out @/summary.parquet",
        "export @/model --labels @/labels.csv",
        "discard @/store",
    ):
        arguments = [*line.replace("@", str(bucket)).split(), "--storage-options", json.dumps(s3_options)]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, (line, result.output)
        output += result.output
    written = read_file_tree(bucket)
    assert written["predicted.csv"] == written["labels.csv"] and written["labels.csv"].count(b"\n") == 801
    assert {"suspects.csv", "summary.parquet", "model/report.html"} <= written.keys()
    assert not [name for name in written if "partial" in name] and list(read_file_tree(tmp_path)) == ["new.npy"]
    output += caplog.text + repr(vars(open_store(bucket / "store"))) + str(written)
    assert s3.SECRET not in output and s3.KEY not in output


def test_s3_options_apply_to_s3a_urls(bucket, s3_options):
    convert(POINTS[:10], f"s3a://{bucket.key}/store", storage_options={"s3": s3_options})
    assert_store_contains(open_store(bucket / "store"), POINTS[:10])


def test_directory_marker_is_not_a_shard(bucket, s3_options, tmp_path):
    write_atomically(bucket / "rows/", b"")
    write_atomically(bucket / "rows/part-0", encode_bin(POINTS[:10]))
    assert_store_contains(
        convert(f"{bucket}/rows", tmp_path / "out", format="u8bin", storage_options=s3_options), POINTS[:10]
    )
