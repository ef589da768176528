"""The commands that fit and apply a model, the demo, and the modules that commands import."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from support import oracles

from lakm_scale import LearningAugmentedKMeans
from lakm_scale.cli import main

ROOT = Path(__file__).parents[2]


def run_cli(command_line):
    return CliRunner().invoke(main, command_line.split(), catch_exceptions=False)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points, predicted, truth = oracles.make_blobs(3000, 6, 3, "float32")
    np.save("x.npy", points)
    np.save("y.npy", predicted)
    return points, predicted, truth


def test_convert_fit_and_predict_match_estimator(dataset, client):
    points, predicted, truth = dataset
    expected = LearningAugmentedKMeans(method="fast-filtering", alpha=[0.1, 0.2], random_state=3).fit(points, predicted)
    assert run_cli("convert x.npy store --labels y.npy").exit_code == 0
    for input_arguments in ("store", "x.npy --labels y.npy", f"store --scheduler {client.scheduler.address}"):
        result = run_cli(
            f"fit {input_arguments} --out model --overwrite --method fast-filtering --alpha 0.1,0.2 --seed 3 --json"
        )
        assert json.loads(result.stdout)["cost"] == pytest.approx(expected.inertia_, rel=1e-9)
        np.testing.assert_allclose(np.load("model/centers.npy"), expected.cluster_centers_, rtol=1e-9)
        np.testing.assert_array_equal(zarr.open_array("model/labels.zarr", mode="r")[:], truth)
    assert "3,000 of 3,000 rows" in run_cli("predict model x.npy --out new.zarr").stdout
    np.testing.assert_array_equal(zarr.open_array("new.zarr", mode="r")[:], truth)
    assert "changed" in run_cli("fit store --out refreshed --init model").stdout


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit missing.npy --out out", "missing.npy"),
        ("fit x.npy --labels short.npy --out out", "2,999 values"),
        ("fit nan.npy --labels y.npy --out out", "row 7 "),
        ("fit x.npy --method best --out out", "method must be one of"),
        ("fit x.npy --alpha many --out out", "numbers such as"),
        ("fit x.npy --memory-limit 1kB --out out", "Raise memory_limit"),
        ("suspects x.npy --labels y.npy --metric manhattan --out out.csv", "not one of 'euclidean', 'cosine'"),
        ("fit x.npy --out user_files --overwrite", "was not modified"),
        ("predict user_files x.npy --out out", "not a saved model"),
        ("predict model narrow.npy --out out", "2 features, but the model was fitted on 6"),
        ("predict model x.npy --out user_files --overwrite", "was not modified"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(dataset, command_line, message):
    points, predicted, _ = dataset
    run_cli("fit x.npy --labels y.npy --method mean --out model")
    np.save("short.npy", predicted[1:])
    np.save("narrow.npy", points[:, :2])
    points[7, 1] = np.nan
    np.save("nan.npy", points)
    os.mkdir("user_files")
    Path("user_files/notes.txt").write_text("keep")
    paths_before = sorted(Path().rglob("*"))
    result = run_cli(command_line)
    assert result.exit_code != 0
    assert message in result.stderr
    assert result.stderr.count("Error") == 1
    assert sorted(Path().rglob("*")) == paths_before


def assert_demo_improves_labels(output):
    result = json.loads(output)
    assert result["after"]["cost"] < 1.001 * result["reference_cost"] < 0.95 * result["before"]["cost"]
    assert result["after"]["accuracy"] > 0.95 > 0.75 > result["before"]["accuracy"]
    correction = result["correction"]
    assert correction["before"]["wrong_labels"] == int(0.3 * result["rows"])
    assert correction["after"]["accuracy"] > 0.95 > 0.75 > correction["before"]["accuracy"]


def test_demo_improves_cost_and_accuracy():
    assert_demo_improves_labels(run_cli("demo --json").stdout)
    assert "label accuracy" in run_cli("demo").stdout


def test_cli_import_excludes_numeric_libraries():
    program = "import sys, lakm_scale.cli; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"numpy", "numba", "sklearn", "dask"} & set(module_names)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_demo_runs_from_installed_package(origin, tmp_path):
    def run_process(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True).stdout

    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run_process(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
        (package,) = (tmp_path / "dist").iterdir()
    run_process(sys.executable, "-m", "venv", "env")
    run_process("env/bin/pip", "install", "--quiet", package)
    assert_demo_improves_labels(run_process("env/bin/lakm", "demo", "--json"))


def test_commands_do_not_import_scikit_learn(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(50, 3)))
    script = """
import sys
from lakm_scale.cli import main
for command_line in [
    "fit x.npy --out model --dry-run",
    "fit x.npy --out model",
    "predict model x.npy --out new.npy",
    "suspects x.npy --labels new.npy --out suspects.csv",
    "export model --centers centers.npy",
]:
    main(command_line.split(), standalone_mode=False)
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
