"""Clients and workers with different instruction sets, on real clusters. Run as a script, this file is the client."""

import os
import platform
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest
from distributed import Client, LocalCluster
from support import oracles

import lakm_scale
from lakm_scale.kernels.jit.instruction_set import ISA

CPU_MASKS = {
    "sse2": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"},
    "ssse3": {"NUMBA_CPU_NAME": "core2", "NUMBA_CPU_FEATURES": "+sse2,+ssse3"},
    "native": {},
}
if ISA.name == "avx512":
    CPU_MASKS["avx2"] = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


def make_data():
    points, truth, _ = oracles.make_blobs(3000, 70, 24, "uint8")
    noisy_labels = np.where(np.arange(len(truth)) % 10 == 0, (truth + 1) % 24, truth)
    return points, noisy_labels


def run_every_pass(client):
    from lakm_scale.kernels.assignment import index_selection
    from lakm_scale.kernels.assignment.cost_model import KernelCostModel

    index_selection.COST_MODEL = KernelCostModel(int8_min_products=0)  # so workers with int8 products use them
    points, labels = make_data()
    options = {"client": client, "progress": False}
    model = lakm_scale.LearningAugmentedKMeans(method="mean", **options).fit(points, labels)
    centers = model.cluster_centers_
    results = {
        "centers": centers,
        "fit": model.labels_,
        "predict": model.predict(points),
        "score": model.score(points),
        "transform": model.transform(points),
        "suspects": lakm_scale.suspects(points, labels, method="mean", **options).table["row"],
    }
    for kind in ("closest", "confusion"):
        results[kind] = lakm_scale.corrupt(points, centers, 0.2, kind, random_state=0, **options)
    estimators = {
        "cosine": lakm_scale.LearningAugmentedKMeans(method="mean", metric="cosine", **options),
        "k-median": lakm_scale.LearningAugmentedKMedian(method="nguyen", alpha=0.2, metric="manhattan", **options),
        "trimming": lakm_scale.KCenter(24, n_outliers=30, **options),
    }
    for name, estimator in estimators.items():
        results[name] = estimator.set_params(random_state=0).fit(points, labels).labels_
        results[f"{name} predict"] = estimator.predict(points)
    with_nan = points.astype(np.float16)  # a CPU without F16C converts NaN to a finite value
    with_nan[1234, 5] = np.nan
    with pytest.raises(lakm_scale.InputError, match="row 1,234 holds NaN or infinity"):
        model.predict(with_nan)
    return {name: np.asarray(value) for name, value in results.items()}


def start_process(stack, arguments, cpu):
    environment = os.environ | CPU_MASKS[cpu] | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], env=environment))
    stack.callback(process.kill)
    return process


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or ISA.name == "sse2", reason="masks x86 features")
def test_every_pair_of_instruction_sets_gives_the_same_results(tmp_path):
    worker_options = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard", "--no-nanny"]
    worker_options += ["--nthreads", "1", "--local-directory", str(tmp_path)]
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack:
        addresses = []
        for cpu in CPU_MASKS:
            cluster = stack.enter_context(LocalCluster(n_workers=0, processes=False, protocol="tcp://", **loopback))
            addresses.append(cluster.scheduler_address)
            start_process(stack, ["-m", "distributed.cli.dask_worker", addresses[-1], *worker_options], cpu)
        clients = [start_process(stack, [__file__, tmp_path / cpu, *addresses], cpu) for cpu in CPU_MASKS]
        assert [client.wait() for client in clients] == [0] * len(CPU_MASKS)

    expected = dict(np.load(tmp_path / "native" / "native.npz"))
    distances = oracles.compute_squared_distances(make_data()[0], expected["centers"])
    np.testing.assert_array_equal(expected["predict"], distances.argmin(axis=1))
    assert len(expected["suspects"]) > 100
    assert (expected["trimming"] == -1).sum() == 30
    for client_cpu in CPU_MASKS:
        for worker_cpu in CPU_MASKS:
            with np.load(tmp_path / client_cpu / f"{worker_cpu}.npz") as actual:
                for name, value in expected.items():
                    np.testing.assert_allclose(actual[name], value, 1e-10, err_msg=f"{client_cpu} {worker_cpu} {name}")


def test_each_worker_builds_one_index_per_pass(tmp_path, small_partitions, client):
    def start_counting(dask_worker):
        from unittest import mock

        from lakm_scale.kernels.assignment import dense_index

        dask_worker.pack_patch = mock.patch.object(dense_index, "pack_centers", wraps=dense_index.pack_centers)
        dask_worker.pack_spy = dask_worker.pack_patch.start()

    def stop_counting(dask_worker):
        dask_worker.pack_patch.stop()
        return dask_worker.pack_spy.call_count

    points, labels = make_data()
    model = lakm_scale.LearningAugmentedKMeans(method="mean").fit(points, labels)
    store = lakm_scale.convert(np.tile(points, (3, 1)), tmp_path / "store")
    assert len(store.segments) > 10
    client.run(start_counting)
    try:
        predicted = np.asarray(model.set_params(client=client).predict(store))
    finally:
        build_counts = client.run(stop_counting)
    assert max(build_counts.values()) == 1
    np.testing.assert_array_equal(predicted, np.tile(model.labels_, 3))


if __name__ == "__main__":
    output_directory, *scheduler_addresses = sys.argv[1:]
    os.mkdir(output_directory)
    for worker_cpu, address in zip(CPU_MASKS, scheduler_addresses, strict=True):
        with closing(Client(address, set_as_default=False)) as connection:
            np.savez(os.path.join(output_directory, worker_cpu), **run_every_pass(connection))
