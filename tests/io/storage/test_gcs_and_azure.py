"""Stores, models and tables on emulators of Google Cloud Storage and Azure Blob Storage."""

import json
import logging
import os
import shutil
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from support import emulators
from support.s3 import FaultInjectingProxy
from support.stores import assert_store_contains, encode_bin, read_file_tree

from lakm_scale import InputError, LearningAugmentedKMeans, StoreError, convert, load_model, open_store
from lakm_scale.cli import main
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.atomic_output import open_atomic_file, open_output_transaction
from lakm_scale.io.locations import list_names, resolve_location, write_atomically
from lakm_scale.io.storage.object_store import ObjectPath
from lakm_scale.io.transactions import lease

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=3000)
POINTS = (RNG.integers(100, size=(3000, 16)) + 80 * LABELS[:, None]).astype(np.uint8)
SMALL_BUDGET = {"memory_limit": 480_000, "n_jobs": 1}  # two segments


class Cloud(NamedTuple):
    bucket: ObjectPath
    options: dict
    proxy: FaultInjectingProxy


@pytest.fixture(scope="module")
def azure_proxy(tmp_path_factory):
    program = shutil.which("azurite-blob")
    if program is None:
        reason = "The Azure tests need `azurite-blob` on PATH; npm has it as azurite."
        pytest.fail(reason) if os.environ.get("LAKM_REQUIRE_AZURE") else pytest.skip(reason)
    with emulators.run_azurite(program, tmp_path_factory.mktemp("azurite")) as port, FaultInjectingProxy(port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def gcs_proxy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gcs")
    with emulators.run_gcs_emulator(directory) as port, emulators.GcsPreconditionProxy(port) as proxy:
        yield proxy


@pytest.fixture
def azure(azure_proxy):
    return create_bucket("az", emulators.make_azure_options(azure_proxy.server_port), azure_proxy)


@pytest.fixture
def gcs(gcs_proxy):
    return create_bucket("gs", emulators.make_gcs_options(gcs_proxy.server_port), gcs_proxy)


@pytest.fixture(params=["azure", "gcs"])
def cloud(request):
    return request.getfixturevalue(request.param)


def create_bucket(protocol, options, proxy):
    bucket = resolve_location(f"{protocol}://b{uuid.uuid4().hex[:12]}", options)
    bucket.filesystem.mkdir(bucket.key)
    return Cloud(bucket, options, proxy)


def test_conditional_requests(cloud):
    file = cloud.bucket / "directory/lock"
    storage = file.storage
    assert storage.head_object(file) is None
    assert storage.put_object_if(file, b"0", storage.unused_version, "nobody") is None
    first = storage.put_object_if(file, b"1", None, "first")
    second = storage.put_object_if(file, b"2", first, "second")
    assert [storage.put_object_if(file, b"3", version, "third") for version in (None, first)] == [None, None]
    storage.delete_object_if(file, first)
    state = storage.head_object(file)
    assert (state.version, state.holder, file.read_bytes()) == (second, "second", b"2")
    assert abs(state.age_seconds) < 60
    storage.delete_object_if(file, second)
    assert not file.exists()


def test_commands_write_stores_models_and_tables(cloud, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "lakm_scale")
    rows = pd.DataFrame({"id": np.arange(400) * 7, "x": POINTS[:400, 0] / 3, "label": LABELS[:400]})
    write_atomically(cloud.bucket / "rows.csv", rows.to_csv(index=False).encode())
    rows.to_csv("rows.csv", index=False)
    output = ""
    for root in (str(cloud.bucket), str(tmp_path)):
        for line in (
            "convert @/rows.csv @/store --id-column id --label-column label",
            "append @/rows.csv @/store --allow-duplicates --id-column id --label-column label",
            "verify @/store",
            "fit @/store --out @/model --method mean",
            "fit @/store --out @/model --method mean --overwrite",
            "predict @/model @/store --out @/predicted.parquet",
            "export @/model --labels @/labels.csv",
            "discard @/store",
        ):
            arguments = [*line.replace("@", root).split(), "--storage-options", json.dumps(cloud.options)]
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert result.exit_code == 0, (line, result.output)
            output += result.output
    written = read_file_tree(cloud.bucket)
    local = read_file_tree(tmp_path)
    assert list_names(cloud.bucket) == list_names(tmp_path)
    for name in ("labels.csv", "predicted.parquet", "model/centers.npy"):
        assert written[name] == local[name]
    assert emulators.AZURE_KEY not in output + caplog.text + str(written) + repr(
        vars(open_store(cloud.bucket / "store"))
    )


def test_workers_read_inputs_and_write_labels(cloud, client):
    bucket, options, _ = cloud
    for shard, points in enumerate(np.split(POINTS, 2)):
        write_atomically(bucket / f"bin/{shard}.u8bin", encode_bin(points))
        write_atomically(bucket / f"rows/{shard}.parquet", pd.DataFrame({"v": list(points)}).to_parquet())
    zarr.create_array(bucket.storage.get_zarr_store(f"{bucket.key}/base.zarr"), data=POINTS)
    for source in ("bin/*.u8bin", "rows", "base.zarr"):
        arguments = {"labels": LABELS, "storage_options": options, "overwrite": True, "client": client}
        assert_store_contains(convert(f"{bucket}/{source}", f"{bucket}/store", **arguments), POINTS, LABELS)
    model = LearningAugmentedKMeans(method="mean", client=client)
    model.fit(f"{bucket}/store", labels_out=f"{bucket}/labels", storage_options=options).save(bucket / "model")
    np.testing.assert_array_equal(load_model(f"{bucket}/model", storage_options=options).labels_, LABELS)


def test_conversion_resumes_after_a_denied_write(cloud, monkeypatch, caplog):
    bucket, options, proxy = cloud
    write_atomically(bucket / "base.u8bin", encode_bin(POINTS))

    def deny_last_checkpoint(method, path, body, headers):
        if method in ("PUT", "POST") and ("0-1.json" in path or b"0-1.json" in body):
            return emulators.Response(403, [("Content-Length", "0")], b"")
        return send_upstream(method, path, body, headers)

    send_upstream = proxy.send_upstream
    arguments = (f"{bucket}/base.u8bin", f"{bucket}/store")
    with monkeypatch.context() as patch, pytest.raises(AccessError, match="cannot be written"):
        patch.setattr(proxy, "send_upstream", deny_last_checkpoint)
        convert(*arguments, storage_options=options, **SMALL_BUDGET)
    assert_store_contains(convert(*arguments, storage_options=options, **SMALL_BUDGET), POINTS)
    assert "Continuing" in caplog.text and list_names(bucket) == {"base.u8bin", "store"}


def test_second_writer_is_refused_until_the_lease_expires(cloud, monkeypatch):
    target = cloud.bucket / "store"
    monkeypatch.setattr(lease, "RENEWALS_PER_LEASE", 100)
    with open_output_transaction(target, "store"), pytest.raises(InputError, match="Another process is writing"):
        convert(POINTS, target)
    monkeypatch.setattr(lease.Lease, "_renew_periodically", lambda self: None)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.1)
    with pytest.raises(AccessError, match="took over"), open_output_transaction(target, "store") as stalled:
        convert(POINTS, target)
        stalled.check_lease()
    assert_store_contains(open_store(target), POINTS)


def test_damaged_chunk_is_named(cloud):
    store = convert(POINTS, cloud.bucket / "store")
    chunk = store.segments[0].points.get_chunk_path(0)
    for damaged in (b"", chunk.read_bytes()[:-1], chunk.read_bytes() + b"0"):
        write_atomically(chunk, damaged)
        with pytest.raises(StoreError, match=f"Chunk {chunk} is damaged"):
            store.verify()


@pytest.mark.filterwarnings("ignore:Sending a large body:ResourceWarning")  # from aiohttp, about the Azure SDK
def test_file_of_several_parts(cloud):
    block = RNG.bytes(3 * 2**20)
    with open_atomic_file(cloud.bucket / "table", overwrite=False) as stream:
        stream.writelines([block] * 4)
    assert read_file_tree(cloud.bucket) == {"table": block * 4}


def test_gcs_server_that_ignores_preconditions_is_refused(gcs):
    with pytest.raises(InputError, match="ignores conditional writes"):
        convert(POINTS, f"{gcs.bucket}/store", storage_options=emulators.make_gcs_options(gcs.proxy.upstream))
    assert not read_file_tree(gcs.bucket)


def test_sas_token_writes_a_store_and_appears_nowhere(azure, caplog):
    from azure.storage.blob import generate_container_sas

    def make_options(permission):
        expiry = datetime.now(UTC) + timedelta(hours=1)
        token = generate_container_sas(
            emulators.AZURE_ACCOUNT, azure.bucket.key, emulators.AZURE_KEY, permission=permission, expiry=expiry
        )
        signatures.append(token.partition("sig=")[2].partition("&")[0])
        return {"abfs": emulators.make_azure_options(azure.proxy.server_port, f"SharedAccessSignature={token}")}

    caplog.set_level(logging.INFO)
    signatures = []
    url = f"abfss://{azure.bucket.key}@{emulators.AZURE_ACCOUNT}.dfs.core.windows.net/store"
    assert_store_contains(convert(POINTS, url, storage_options=make_options("racwdl")), POINTS)
    with pytest.raises(AccessError, match="cannot be written") as caught:
        convert(POINTS, url, storage_options=make_options("rl"), overwrite=True)
    text = caplog.text + str(caught.value) + str(read_file_tree(azure.bucket))
    assert not [signature for signature in signatures if unquote(signature) in unquote(text)]


def test_command_on_azure_exits_without_a_traceback(azure):
    convert(POINTS, azure.bucket / "store")
    script = "import weakref; weakref.finalize(int, int); from lakm_scale.cli import main; main()"  # the worst order
    arguments = ["info", f"{azure.bucket}/store", "--storage-options", json.dumps(azure.options)]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def replace_response_header(monkeypatch, proxy, name, choose_value):
    """`choose_value(method, path)` returns the new value of the header `name`, or None to keep the response."""
    send_upstream = proxy.send_upstream

    def send_and_replace(method, path, *request):
        response = send_upstream(method, path, *request)
        value = choose_value(method, path)
        others = [header for header in response.headers if header[0] != name]
        return response if value is None else response._replace(headers=[*others, (name, value)])

    monkeypatch.setattr(proxy, "send_upstream", send_and_replace)


@pytest.mark.parametrize("final_status", ["success", "failed"])
def test_azure_copy_is_awaited(azure, monkeypatch, final_status):
    write_atomically(azure.bucket / "source", b"data")
    statuses = ["pending", "pending", final_status]
    replace_response_header(monkeypatch, azure.proxy, "x-ms-copy-status", lambda *request: statuses.pop(0))
    if final_status == "success":
        azure.bucket.storage.copy_file(azure.bucket / "source", azure.bucket / "target")
    else:
        with pytest.raises(AccessError, match="has the status 'failed'"):
            azure.bucket.storage.copy_file(azure.bucket / "source", azure.bucket / "target")
    assert not statuses


def test_azure_account_with_a_hierarchical_namespace_is_refused(azure, monkeypatch):
    replace_response_header(monkeypatch, azure.proxy, "x-ms-is-hns-enabled", lambda *request: "true")
    with pytest.raises(InputError, match="hierarchical namespace"):
        convert(POINTS, azure.bucket / "store")
    assert not read_file_tree(azure.bucket)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("az://container/store?sv=1&sig=SECRET", {}),
        ("az://me:SECRET@container/store", {}),
        ("gs://me:SECRET@bucket/store", {}),
        ("az://container/store", {"connection_string": "AccountKey=SECRET;malformed"}),
    ],
)
def test_refusals_show_no_credentials(url, options):
    with pytest.raises(InputError, match="storage_options") as caught:
        convert(POINTS, url, storage_options=options)
    assert "SECRET" not in str(caught.value)
