"""The limit that a memory error names is enough at the first try."""

import gzip
import re

import numpy as np
import pytest
from support import clusters, fits
from support.stores import encode_bin

from lakm_scale import InputError, convert, suspects
from lakm_scale.execution.job import open_job
from lakm_scale.execution.memory_advice import require_memory
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.limits import MIB

slow = pytest.mark.slow


def follow_advice(run_job, memory_limit):
    """Run `run_job(memory_limit)`, which must be refused, and then with the advised limit, which is returned."""
    with pytest.raises(InputError, match="Raise memory_limit") as raised:
        run_job(memory_limit)
    advised_limit = re.search(r"at least '(\d+MiB)'", str(raised.value))[1]
    run_job(advised_limit)
    return advised_limit


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("advice")
    points, predicted = fits.make_rows(60_000, "uint8", 64)
    np.save(directory / "x.npy", points)
    np.save(directory / "y.npy", predicted)
    (directory / "x.u8bin.gz").write_bytes(gzip.compress(encode_bin(points), 1))
    convert(points, directory / "store", labels=predicted)
    return directory


@pytest.mark.parametrize("name", [n if n == "auto" else pytest.param(n, marks=slow) for n in fits.MODELS])
def test_advice_suffices_for_each_method(name, inputs):
    paths = [inputs / "store"] if name == "mean" else [inputs / "x.npy", inputs / "y.npy"]  # which it fits in 1 MB
    follow_advice(lambda limit: fits.make_model(name, memory_limit=limit).fit(*paths), "1MB")


@pytest.mark.parametrize("operation", ["plan", "fit"])
@pytest.mark.parametrize("points_name", ["store", pytest.param("x.u8bin.gz", marks=slow)])
def test_advice_from_opening_the_input_suffices_for_the_fit(operation, points_name, inputs):
    def run_job(limit):
        getattr(fits.make_model("auto", memory_limit=limit), operation)(inputs / points_name, inputs / "y.npy")

    follow_advice(run_job, "1MB")


@pytest.mark.parametrize("operation", ["predict", "score", "transform"])
def test_advice_suffices_although_partitions_grow_with_the_limit(operation, inputs):
    points = np.load(inputs / "x.npy")
    # Normalized 8-bit rows are eight times as large as their partition, so their memory grows faster than the limit.
    model = fits.make_model("auto", metric="cosine").fit(points[:2000])
    follow_advice(lambda limit: getattr(model.set_params(memory_limit=limit), operation)(points), "100kB")


@slow
@pytest.mark.parametrize("operation", ["predict", "score"])
@pytest.mark.parametrize("name", ["auto", "manhattan auto", "thresholded", "k-center"])
def test_advice_suffices_for_each_fitted_estimator(name, operation, inputs):
    model = fits.make_model(name).fit(np.load(inputs / "x.npy")[:2000])
    follow_advice(lambda limit: getattr(model.set_params(memory_limit=limit), operation)(inputs / "store"), "1MB")


@slow
def test_advice_suffices_for_suspects_and_conversion(inputs, tmp_path):
    follow_advice(lambda limit: suspects(inputs / "x.npy", inputs / "y.npy", memory_limit=limit), "1MB")
    follow_advice(lambda limit: convert(inputs / "x.u8bin.gz", tmp_path / "store", memory_limit=limit), 30)


def test_advice_covers_later_stages_and_retained_memory():
    def estimate_stages(context):
        yield ResourceEstimate("first", task_bytes=2 * MIB, retained_bytes=5 * MIB)
        yield ResourceEstimate("second", task_bytes=7 * MIB, pending_result_bytes=MIB)

    def run_job(limit):
        with open_job(limit) as context:
            require_memory(context, estimate_stages)

    assert follow_advice(run_job, MIB) == "13MiB"


@slow
def test_advice_names_the_limits_of_the_client_and_of_the_workers(inputs, tmp_path):
    def run_fit(worker_limit, memory_limit):
        with clusters.start_cluster(tmp_path, 1, memory_limit=worker_limit) as client:
            fits.make_model("auto", client=client, memory_limit=memory_limit).fit(inputs / "store")

    with pytest.raises(InputError) as raised:
        run_fit("432MiB", "1MB")
    run_fit(*re.search(r"--memory-limit (\d+MiB).*at least '(\d+MiB)'", str(raised.value)).groups())
