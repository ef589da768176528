"""Outputs never replace inputs, lazy labels never change silently, and a dry run refuses what the fit refuses."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

from lakm_scale import InputError, KCenter, LearningAugmentedKMeans, StoreError, convert, export, load_model
from lakm_scale.cli import main

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=300)
POINTS = 20 * RNG.normal(size=(3, 4))[LABELS] + RNG.normal(size=(300, 4))


def fit_means(points=POINTS, labels=LABELS, **options):
    return LearningAugmentedKMeans(method="mean").fit(points, labels, **options)


def run_command(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("points.npy", POINTS)
    np.savetxt("labels.csv", LABELS, fmt="%d", header="label", comments="")
    Path("shards").mkdir()
    np.save("shards/part-0.npy", POINTS)
    Path("link.npy").symlink_to("points.npy")
    convert(POINTS, "store", labels=LABELS)
    fit_means().save("model")


@pytest.mark.parametrize(
    "command",
    [
        "predict model points.npy --out points.npy",
        "predict model link.npy --out shards/../points.npy",
        "predict model shards/*.npy --out shards/part-0.npy",
        "predict model shards --out shards/part-1.npy",
        "predict model points.npy --out model/centers.npy",
        "predict model points.npy --out model/labels.zarr",
        "predict model store --out store/labels.zarr",
        "fit store --out store/model",
        "fit store --out store/model --dry-run",
        "fit store --out other --report store/page.html",
        "fit points.npy --labels model/labels.zarr --out model",
        "fit points.npy --init model --out model/refit",
        "suspects points.npy --labels labels.csv#label --out labels.csv",
        "suspects store --out found.csv --summary-out store/summary.csv",
        "export model --centers model/centers.npy",
        "corrupt store --alpha 0.1 -k 3 --out store/instance",
    ],
)
def test_command_refuses_an_output_that_overlaps_an_input(command):
    files_before = read_all_files()
    result = run_command(f"{command} --overwrite")
    assert result.exit_code == 1
    assert "an input of this job" in result.output
    assert read_all_files() == files_before


def test_python_call_refuses_an_output_that_overlaps_an_input():
    zarr.create_array("points.zarr", data=POINTS)
    model = load_model("model")
    files_before = read_all_files()
    for call in [
        lambda: model.predict(POINTS, labels_out="model/labels.zarr", overwrite=True),
        lambda: model.predict(zarr.open("points.zarr"), labels_out="points.zarr/labels"),
        lambda: export(model, centers="model/centers.npy", overwrite=True),
        lambda: fit_means(POINTS, "model/labels.zarr", labels_out="model/labels.zarr", overwrite=True),
        lambda: fit_means("store", None).save("store/model"),
    ]:
        with pytest.raises(InputError, match="an input of this job"):
            call()
    assert read_all_files() == files_before


def test_refit_may_replace_the_model_that_it_starts_from():
    assert run_command("fit points.npy --init model --out model --overwrite").exit_code == 0
    np.testing.assert_array_equal(load_model("model").labels_, LABELS)


def test_lazy_labels_of_a_replaced_model_raise(root, request):
    options = {} if isinstance(root, Path) else {"storage_options": request.getfixturevalue("s3_options")}
    path = str(root / "model")
    fit_means().save(path, **options)
    model = load_model(path, **options)
    lazy_labels = model.labels_
    fit_means(POINTS, (LABELS + 1) % 3).save(path, overwrite=True, **options)
    for read in [lazy_labels.compute, lambda: export(model, labels="out.npy"), lambda: model.save("copy")]:
        with pytest.raises(StoreError, match="replaced"):
            read()
    assert not Path("out.npy").exists()
    assert not Path("copy").exists()
    np.testing.assert_array_equal(load_model(path, **options).labels_, (LABELS + 1) % 3)


def test_lazy_labels_of_a_replaced_prediction_raise():
    np.save("reversed.npy", POINTS[::-1])
    model = fit_means()
    first = pickle.loads(pickle.dumps(model.predict("points.npy", labels_out="out.zarr")))  # as a worker gets it
    np.testing.assert_array_equal(first, LABELS)
    model.predict("reversed.npy", labels_out="out.zarr", overwrite=True)
    with pytest.raises(StoreError, match="replaced"):
        first.compute()


def test_model_saved_over_itself_keeps_its_labels():
    model = load_model("model")
    model.save("model", overwrite=True)
    np.testing.assert_array_equal(model.labels_, LABELS)


@pytest.mark.parametrize(
    "flags",
    [
        "--out model",
        "--out shards --overwrite",
        "--out new --method det",
        "--out new -k 301",
        "--out new --estimator kcenter -k 301",
        "--out new --seed -1",
        "--out new --report labels.csv --overwrite",
        "--out new --report new/other.html",
        "--out new --init zeros.npy --metric cosine",
    ],
)
def test_dry_run_gives_the_error_of_the_fit(flags):
    np.save("zeros.npy", np.zeros((2, 4)))
    planned = run_command(f"fit points.npy {flags} --dry-run")
    fitted = run_command(f"fit points.npy {flags}")
    assert planned.exit_code == fitted.exit_code == 1
    assert planned.output == fitted.output


def test_plan_checks_labels_out_as_fit_does():
    fit_means(labels_out="labels.zarr")
    with pytest.raises(InputError, match="already exists"):
        KCenter(3).plan(POINTS, labels_out="labels.zarr")
    assert KCenter(3).plan(POINTS, labels_out="labels.zarr", overwrite=True)["clusters"] == 3
    with pytest.raises(InputError, match="needs compute_labels"):
        LearningAugmentedKMeans(compute_labels=False).plan(POINTS, labels_out="other.zarr")
