"""The permissions, limits and partial failures that Amazon documents for S3, on MinIO behind a proxy."""

import io
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import unquote, urlsplit

import numpy as np
import pandas as pd
import pytest
import zarr
from support.s3 import Response
from support.stores import assert_store_contains, convert_to_store, read_file_tree

from lakm_scale import InputError, LearningAugmentedKMeans, append, convert, discard, load_model, open_store
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.atomic_output import open_atomic_file
from lakm_scale.io.locations import copy_file, list_names, resolve_location, write_atomically
from lakm_scale.io.storage import buffering, s3
from lakm_scale.limits import MIB

pytestmark = pytest.mark.slow
POINTS = np.random.default_rng(0).random((60, 4))
LABELS = np.arange(60) % 2
WRITE_ACTIONS = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"]


def encode_npy(points):
    buffer = io.BytesIO()
    np.save(buffer, points)
    return buffer.getvalue()


def grant_anonymous_access(bucket, proxy, actions=("s3:GetObject",), listed_prefix=None):
    """Set a bucket policy, and return the storage options of a user to whom only that applies."""
    allow = {"Effect": "Allow", "Principal": {"AWS": ["*"]}}
    statements = [allow | {"Action": list(actions), "Resource": [f"arn:aws:s3:::{bucket.key}/*"]}]
    if listed_prefix is not None:
        condition = {"StringLike": {"s3:prefix": [f"{listed_prefix}*"]}}
        listing = allow | {"Action": ["s3:ListBucket"], "Resource": [f"arn:aws:s3:::{bucket.key}"]}
        statements.append(listing | {"Condition": condition} if listed_prefix else listing)
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    bucket.filesystem.call_s3("put_bucket_policy", Bucket=bucket.key, Policy=policy)
    return {"anon": True, "endpoint_url": proxy.options["endpoint_url"]}


def deny_missing_keys(proxy):
    """Amazon answers 403 for a missing key if the permission to list has a condition. MinIO may answer 404."""
    send_upstream = proxy.send_upstream

    def send_and_deny(method, *request):
        response = send_upstream(method, *request)
        is_missing = response.status == 404 and method in ("GET", "HEAD")
        return Response(403, [("Content-Length", "0")], b"") if is_missing else response

    proxy.send_upstream = send_and_deny


def list_open_uploads(bucket, proxy):
    """Return the keys whose uploads began through `proxy` and are still open. MinIO can list only those of one key."""
    paths = {urlsplit(path).path for method, path, _ in proxy.requests if method == "POST" and "?uploads" in path}
    keys = [path.removeprefix(f"/{bucket.key}/") for path in paths]
    assert keys
    list_uploads = partial(bucket.filesystem.call_s3, "list_multipart_uploads", Bucket=bucket.key)
    return [key for key in keys if list_uploads(Prefix=key).get("Uploads")]


def test_object_and_store_are_read_without_the_permission_to_list(bucket, proxy, tmp_path):
    write_atomically(bucket / "data/points.npy", encode_npy(POINTS))
    write_atomically(bucket / "data/labels.npy", encode_npy(LABELS))
    write_atomically(bucket / "data/rows.parquet", pd.DataFrame({"v": list(POINTS)}).to_parquet())
    convert(POINTS, bucket / "data/store")
    options = {"labels": f"{bucket}/data/labels.npy", "storage_options": grant_anonymous_access(bucket, proxy)}
    deny_missing_keys(proxy)
    for name in ("points.npy", "rows.parquet", "store"):
        assert_store_contains(convert_to_store(f"{bucket}/data/{name}", tmp_path, **options), POINTS, LABELS)
    for name in ("missing.npy", "*.npy", ""):
        with pytest.raises(AccessError, match="your permissions; some servers also deny a path that does not exist"):
            convert_to_store(f"{bucket}/data/{name}", tmp_path, **options)


def test_listing_is_needed_only_under_the_prefix_of_the_input(bucket, proxy, tmp_path):
    for shard, points in enumerate(np.split(POINTS, 2)):
        write_atomically(bucket / f"team/rows/{shard}.parquet", pd.DataFrame({"v": list(points)}).to_parquet())
    zarr.create_array(bucket.storage.get_zarr_store(f"{bucket.key}/team/array.zarr"), data=POINTS)
    deny_missing_keys(proxy)
    for prefix, pattern in (("rows", ""), ("rows", "/*.parquet"), ("array.zarr", "")):
        options = grant_anonymous_access(bucket, proxy, listed_prefix=f"team/{prefix}/")
        store = convert_to_store(f"{bucket}/team/{prefix}{pattern}", tmp_path, storage_options=options)
        assert_store_contains(store, POINTS)


def test_outputs_are_written_with_listing_limited_to_a_prefix(bucket, proxy):
    options = grant_anonymous_access(bucket, proxy, WRITE_ACTIONS, listed_prefix="team/")
    deny_missing_keys(proxy)
    store = append(POINTS[:5], convert(POINTS, f"{bucket}/team/store", labels=LABELS, storage_options=options))
    model = LearningAugmentedKMeans(method="mean").fit(store)
    model.save(f"{bucket}/team/model", storage_options=options)
    np.testing.assert_array_equal(load_model(f"{bucket}/team/model", storage_options=options).labels_, model.labels_)
    with pytest.raises(InputError, match="no such file"):
        convert(f"{bucket}/team/missing.npy", f"{bucket}/team/other", storage_options=options)


@pytest.mark.parametrize("copy_part_bytes", [5 * MIB, s3._COPY_PART_BYTES])
def test_access_point_arn_takes_the_place_of_a_bucket(bucket, proxy, monkeypatch, copy_part_bytes):
    """The client sends its requests for the access point's host to the proxy, which maps them to the bucket."""
    arn = "arn:aws:s3:us-east-1:123456789012:accesspoint/points"
    actions = [*WRITE_ACTIONS, "s3:AbortMultipartUpload"]
    options = grant_anonymous_access(bucket, proxy, actions, listed_prefix="")
    options |= {"endpoint_url": "http://localhost", "config_kwargs": {"proxies": {"http": options["endpoint_url"]}}}
    send_upstream = proxy.send_upstream
    hosts = set()

    def map_access_point(method, path, body, headers):
        url = urlsplit(path)
        hosts.add(url.hostname)
        headers = {name.lower(): value for name, value in headers.items()} | {"host": "127.0.0.1"}
        if "x-amz-copy-source" in headers:
            headers["x-amz-copy-source"] = unquote(headers["x-amz-copy-source"]).replace(f"{arn}/object", bucket.key)
        return send_upstream(method, f"/{bucket.key}{url.path}?{url.query}", body, headers)

    proxy.send_upstream = map_access_point
    monkeypatch.setattr(s3, "_COPY_PART_BYTES", copy_part_bytes)
    write_atomically(bucket / "rows/0.parquet", pd.DataFrame({"v": list(POINTS)}).to_parquet())
    for _ in range(2):
        convert(f"s3://{arn}/rows", f"s3://{arn}/store", storage_options=options, overwrite=True)
    assert_store_contains(open_store(bucket / "store"), POINTS)
    with open_atomic_file(resolve_location(f"s3://{arn}/table", options), overwrite=False) as stream:
        stream.write(bytes(6 * MIB))
    assert (bucket / "table").read_bytes() == bytes(6 * MIB)
    assert list_names(bucket) == {"rows", "store", "table"} and hosts == {"points-123456789012.localhost"}
    with pytest.raises(InputError, match="entire bucket"):
        convert(POINTS, f"s3://{arn}", storage_options=options)


@pytest.mark.parametrize(
    ("code", "failure_count", "request_count"), [("SlowDown", 2, 3), ("InternalError", 9, 5), ("AccessDenied", 9, 1)]
)
def test_transient_errors_of_single_keys_are_retried(bucket, proxy, monkeypatch, code, failure_count, request_count):
    send_upstream = proxy.send_upstream
    batches = []

    def fail_one_key(method, path, body, headers):
        batches.append(re.findall("<Key>(.*?)</Key>", body.decode()))
        if len(batches) > failure_count:
            return send_upstream(method, path, body, headers)
        data = f"<DeleteResult><Error><Key>d/b</Key><Code>{code}</Code></Error></DeleteResult>".encode()
        return Response(200, [("Content-Length", str(len(data)))], data)

    write_atomically(bucket / "d/b", b"data")
    monkeypatch.setattr(s3, "_DELETE_RETRY_SECONDS", (0,) * 4)
    proxy.send_upstream = fail_one_key
    directory = resolve_location(f"{bucket}/d", proxy.options)
    if failure_count < request_count:
        directory.storage.delete_objects(directory, ["a", "b"])
        assert not read_file_tree(bucket)
    else:
        with pytest.raises(AccessError, match=f"d/b was not deleted: {code}"):
            directory.storage.delete_objects(directory, ["a", "b"])
    assert batches == [["d/a", "d/b"], *[["d/b"]] * (request_count - 1)]


def test_10000_parts_hold_terabytes():
    uploaded_bytes = 0
    for _ in range(10_000):
        part_bytes = max(buffering.BLOCK_BYTES, buffering.get_part_bytes(uploaded_bytes))
        assert part_bytes <= 5 * 2**30
        uploaded_bytes += part_bytes
    assert uploaded_bytes > 10**13


def test_parts_of_uploads_and_copies_grow(bucket, proxy, monkeypatch):
    monkeypatch.setattr(buffering, "_PART_SIZE_DIVISOR", 1)
    monkeypatch.setattr(s3, "_COPY_PART_BYTES", 5 * MIB)
    monkeypatch.setattr(s3, "_MAX_PART_COUNT", 2)
    blocks = [bytes([index]) * MIB for index in range(33)]
    with open_atomic_file(resolve_location(f"{bucket}/table", proxy.options), overwrite=False) as stream:
        stream.writelines(blocks)
    is_copy = ["partial" not in path for _, path, _ in proxy.requests if "partNumber" in path]
    assert is_copy.count(False) < 33 / 8 and is_copy.count(True) == 2
    assert read_file_tree(bucket) == {"table": b"".join(blocks)}


@pytest.mark.parametrize("failing_key", ["partial", "/table?"])
def test_discard_aborts_the_uploads_of_a_disconnected_writer(bucket, proxy, monkeypatch, failing_key):
    def disconnect_at_part(method, path):
        if "partNumber" in path and failing_key in path:
            proxy.fault = lambda method, path: 403
            return 403

    monkeypatch.setattr(s3, "_COPY_PART_BYTES", 5 * MIB)
    monkeypatch.setattr("lakm_scale.io.transactions.lease.LEASE_SECONDS", 0.5)
    target = resolve_location(f"{bucket}/table", proxy.options)
    target.filesystem.call_s3("create_multipart_upload", Bucket=bucket.key, Key="table-of-another-job")
    proxy.fault = disconnect_at_part
    with pytest.raises(AccessError), open_atomic_file(target, overwrite=False) as stream:
        stream.write(bytes(9 * MIB))
    assert len(list_open_uploads(bucket, proxy)) == 2
    assert discard(bucket / "table")
    assert list_open_uploads(bucket, proxy) == ["table-of-another-job"]
    assert not read_file_tree(bucket)


def test_failed_multipart_copy_is_aborted(bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3, "_COPY_PART_BYTES", 5 * MIB)
    write_atomically(bucket / "source", bytes(6 * MIB))
    proxy.fault = lambda method, path: 403 if "partNumber=2" in path else None
    root = resolve_location(str(bucket), proxy.options)
    with pytest.raises(AccessError):
        copy_file(root / "source", root / "target")
    assert not list_open_uploads(bucket, proxy)


def test_server_that_ignores_only_if_match_is_refused(bucket, proxy):
    options = grant_anonymous_access(bucket, proxy, WRITE_ACTIONS, listed_prefix="")
    send_upstream = proxy.send_upstream
    proxy.send_upstream = lambda method, path, body, headers: send_upstream(
        method, path, body, {name: value for name, value in headers.items() if name.lower() != "if-match"}
    )
    with pytest.raises(InputError, match="ignores conditional writes"):
        convert(POINTS, f"{bucket}/store", storage_options=options)
    assert not read_file_tree(bucket)


def test_every_thread_has_a_connection(bucket, proxy):
    write_atomically(bucket / "file", b"data")
    barrier = threading.Barrier(32, timeout=60)

    def wait_for_other_requests(method, path):
        barrier.wait()

    proxy.fault = wait_for_other_requests
    file = resolve_location(f"{bucket}/file", proxy.options | {"config_kwargs": {"retries": {"max_attempts": 0}}})
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda _: file.read_bytes(0, 4), range(32))) == [b"data"] * 32


def test_headers_are_small_reads_of_several_shards_at_once(bucket, proxy):
    for shard in range(5):
        write_atomically(bucket / f"rows/{shard}.npy", encode_npy(np.zeros((2**13, 16))))
    barrier = threading.Barrier(4, timeout=60)
    waiting_paths = {f"/{bucket.key}/rows/{shard}.npy" for shard in range(1, 5)}

    def wait_for_other_shards(method, path):
        if method == "GET" and path in waiting_paths:
            waiting_paths.remove(path)
            barrier.wait()

    proxy.fault = wait_for_other_shards
    LearningAugmentedKMeans(2).plan(f"{bucket}/rows", storage_options=proxy.options)
    assert not waiting_paths and not barrier.broken
    assert sum(size for *_, size in proxy.requests) < 5 * 2**16


def test_read_ahead_grows_during_a_sequential_read(bucket, proxy):
    data = np.random.default_rng(0).bytes(12 * MIB)
    write_atomically(bucket / "file", data)
    file = resolve_location(f"{bucket}/file", proxy.options)
    with file.storage.open_file(file.key) as stream:
        assert b"".join(iter(lambda: stream.read(5000), b"")) == data
    assert sum(method == "GET" for method, *_ in proxy.requests) == 5
