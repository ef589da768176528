"""Plans, compared with the passes, bytes and memory that the fit then measures."""

import gzip
import inspect
import json
import os
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from support import fits
from support.stores import encode_bin

from lakm_scale import InputError, LearningAugmentedKMedian, convert
from lakm_scale.algorithms.common import assignment
from lakm_scale.cli import main
from lakm_scale.execution.checkpoint import journal


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plans")
    for dtype in ("float32", "uint8"):
        points, predicted = fits.make_rows(300_000, dtype, 24)
        convert(points, directory / dtype, labels=predicted)
    np.save(directory / "x.npy", points)
    np.save(directory / "y.npy", predicted)
    np.save(directory / "w.npy", np.arange(len(points)) % 3)
    (directory / "x.u8bin.gz").write_bytes(gzip.compress(encode_bin(points), 1))
    return directory


def assert_fit_matches_plan(model, inputs, scratch, monkeypatch, has_fixed_pass_count=True):
    monkeypatch.setattr(journal, "MIN_CHECKPOINT_SECONDS", 1e4)  # plans exclude checkpoints
    model.set_params(scratch_dir=scratch).fit(*inputs)  # loads the kernels
    scratch_sizes = [0]

    def record_scratch_size(event):
        if event.rows == event.total_rows:
            scratch_sizes.append(
                sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file() and file.name != "fit")
            )

    plan = model.plan(*inputs)
    tracemalloc.start()
    report = model.set_params(progress=record_scratch_size).fit(*inputs).report_
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    extra_passes = report["passes"] - plan["passes"]
    assert 0 <= extra_passes <= plan["most_passes"] - plan["passes"]
    if has_fixed_pass_count:
        assert extra_passes == 0
        assert report["bytes_read"] == pytest.approx(plan["bytes_read"], rel=0.05)
    assert report["bytes_read"] <= 1.05 * plan["most_bytes_read"]
    assert plan["scratch_bytes"] / 3 <= max(scratch_sizes) <= plan["scratch_bytes"]
    assert peak_bytes <= plan["memory_bytes"] <= 4 * peak_bytes + 2**26  # mapped chunks are planned for, but not traced


@pytest.mark.parametrize("name", [n if n == "auto" else pytest.param(n, marks=pytest.mark.slow) for n in fits.MODELS])
def test_plan_matches_fit_for_each_method(name, inputs, tmp_path, monkeypatch):
    # Geometric medians take as many steps as they need, and Ergun's alpha decides whether it reads the data at all.
    has_fixed_pass_count = name not in ("euclidean nguyen", "euclidean ergun", "manhattan ergun")
    assert_fit_matches_plan(fits.make_model(name), [inputs / "float32"], tmp_path, monkeypatch, has_fixed_pass_count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files", "parameters"),
    [
        ("det", ["uint8"], {}),
        ("det", ["float32"], {"memory_limit": "60MB"}),
        ("auto", ["uint8"], {"compute_labels": False}),
        ("auto", ["uint8"], {"init": np.eye(3, 24)}),
        ("mean", ["x.npy", "y.npy", "w.npy"], {"metric": "cosine"}),
        ("auto", ["x.u8bin.gz", "y.npy"], {}),
    ],
    ids=str,
)
def test_plan_matches_fit_for_other_inputs_and_parameters(name, files, parameters, inputs, tmp_path, monkeypatch):
    assert_fit_matches_plan(
        fits.make_model(name, **parameters), [inputs / file for file in files], tmp_path, monkeypatch
    )


@pytest.fixture
def store_without_chunks(inputs, tmp_path):
    """A store whose points cannot be read."""
    return shutil.copytree(inputs / "float32", tmp_path / "store_without_chunks", ignore=shutil.ignore_patterns("c.*"))


def test_dry_run_reads_no_points_and_writes_nothing(store_without_chunks, tmp_path):
    command = ["fit", str(store_without_chunks), "--method", "det", "--out", f"{tmp_path}/out", "--dry-run"]
    assert "2 passes" in CliRunner().invoke(main, command).stdout
    plan = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert plan["output_bytes"] >= 300_000
    assert os.listdir(tmp_path) == ["store_without_chunks"]


@pytest.mark.parametrize("method_name", ["plan", "fit"])
@pytest.mark.parametrize(
    ("name", "memory_limit", "free_bytes", "message"),
    [
        ("mean", "1MB", 10**9, "Raise memory_limit"),
        ("thresholded", "15MB", 10**9, "Raise memory_limit"),
        ("det", "60MB", 10**6, "move scratch_dir"),
        ("thresholded", None, 10**6, "move scratch_dir"),
        ("auto", None, 10**5, "move the output"),
    ],
)
def test_insufficient_memory_or_disk_is_rejected_before_reading(
    method_name, name, memory_limit, free_bytes, message, store_without_chunks, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    with pytest.raises(InputError, match=message):
        getattr(fits.make_model(name, memory_limit=memory_limit), method_name)(
            store_without_chunks, labels_out=tmp_path / "labels"
        )
    assert os.listdir(tmp_path) == ["store_without_chunks"]


def test_insufficient_disk_for_stream_is_rejected_before_conversion(inputs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    events = []
    with pytest.raises(InputError, match="move scratch_dir"):
        fits.make_model("auto", progress=events.append).fit(inputs / "x.u8bin.gz")
    assert not events


def test_plan_of_text_table_requires_max_rows(tmp_path):
    (tmp_path / "x.csv").write_text("a,b,label\n" + "1.5,2,cat\n3,4,dog\n" * 50)
    with pytest.raises(InputError, match="max_rows"):
        fits.make_model("auto").plan(tmp_path / "x.csv", label_column="label")
    model = fits.make_model("auto", n_clusters=2)
    plan = model.plan(tmp_path / "x.csv", label_column="label", max_rows=100)
    assert (plan["input"]["rows"], plan["clusters"]) == (100, 2)
    assert "assumed" in str(plan)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_kmedian_plan_counts_the_state_of_its_assignment_pass(metric, inputs, monkeypatch):
    state_sizes = {}

    def record_state_bytes(*arguments):
        caller = "plan" if inspect.currentframe().f_back.f_code.co_name == "estimate_assignment" else "last pass"
        state_sizes[caller] = estimate_state_bytes(*arguments)
        return state_sizes[caller]

    estimate_state_bytes = assignment.estimate_assignment_state_bytes
    monkeypatch.setattr(assignment, "estimate_assignment_state_bytes", record_state_bytes)
    model = LearningAugmentedKMedian(method="fast-sampling", alpha=0.2, metric=metric, refine=True, tol=1e-5)
    model.set_params(random_state=0).fit(inputs / "uint8")
    assert state_sizes["plan"] == state_sizes["last pass"]
