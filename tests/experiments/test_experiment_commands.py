"""`lakm corrupt`, `lakm evaluate` and `lakm reproduce`, and their Python functions."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from support import oracles

from lakm_scale import InputError, convert, corrupt, reproduce
from lakm_scale.cli import main
from lakm_scale.experiments import published_results, reproduction, result_tables

SMALL_EXPERIMENT = {"methods": ["k-means++", "det"], "alphas": [0.1, 0.3], "ks": [2], "n_clusters": 3, "runs": 2}


def run_cli(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


@pytest.fixture
def points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return oracles.make_blobs(900, 4, 3, "float32")[0]


def test_corrupt_fit_and_evaluate_commands_run_in_sequence(points):
    np.savetxt("x.csv", points, delimiter=",")
    summary = json.loads(run_cli("corrupt x.csv --out case -k 3 --alpha 0.2 --seed 0 --json").stdout)
    predicted = zarr.open_array("case/predicted.zarr")[:]
    true_labels = zarr.open_array("case/labels.zarr")[:]
    assert np.bincount(true_labels[predicted != true_labels]).tolist() == (np.bincount(true_labels) // 5).tolist()
    assert summary["reference_cost"] == pytest.approx(oracles.compute_cost(points, np.load("case/centers.npy")))
    assert 0.19 < summary["alpha"] < 0.3

    scores = json.loads(run_cli("evaluate case/predicted.zarr x.csv --reference case --json").stdout)
    assert scores["alpha"] == summary["alpha"] and scores["cost_ratio"] > 2
    assert run_cli("fit x.csv --labels case/predicted.zarr --out model").exit_code == 0
    assert "1.0000 of the reference's" in run_cli("evaluate model x.csv --reference case").stdout
    assert "cost" not in run_cli("evaluate model --reference case").stdout

    repeat_command = "corrupt x.csv --out case --centers model --alpha 0.1 --kind farthest"
    assert "already exists" in run_cli(repeat_command).stderr
    assert "farthest, alpha 0.1" in run_cli(f"{repeat_command} --overwrite").stdout
    assert "not just a test instance" in run_cli("corrupt x.csv --out model -k 3 --alpha 0.1 --overwrite").stderr
    assert "either n_clusters" in run_cli("corrupt x.csv --out other --alpha 0.1").stderr
    assert not Path("other").exists()


def test_corrupt_on_cluster_matches_threads(points, client, small_partitions):
    tiled_points = np.tile(points, (20, 1))
    expected = corrupt(tiled_points, points[:4], 0.3, random_state=0)
    assert (corrupt(tiled_points, points[:4], 0.3, random_state=0, client=client) == expected).all()


def get_scores(result):
    return [[row[name] for name in ("cost", "nmi", "ari", "realised_alpha")] for row in result["rows"]]


def test_reproduce_resumes_after_interruption(points, monkeypatch):
    expected = reproduce(points, out="uninterrupted", **SMALL_EXPERIMENT)
    score_method = reproduction._Case.score_method
    calls = []

    def interrupt_sixth_call(*arguments):
        calls.append(arguments)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return score_method(*arguments)

    monkeypatch.setattr(reproduction._Case, "score_method", interrupt_sixth_call)
    store = convert(points, "store")
    with pytest.raises(KeyboardInterrupt):
        reproduce(store, out="resumed", **SMALL_EXPERIMENT)
    np.testing.assert_allclose(
        get_scores(reproduce(store, out="resumed", **SMALL_EXPERIMENT)), get_scores(expected), rtol=1e-9
    )
    assert len(calls) == 3 * 2 * 2 + 1
    assert Path("resumed/plot.png").read_bytes().startswith(b"\x89PNG")
    assert len(Path("resumed/table.csv").read_text().splitlines()) == 1 + 3 * 2

    for changes in ({"X": points + 1}, {"kind": "uniform"}, {"random_state": 1}):
        with pytest.raises(InputError, match="holds an experiment with another"):
            reproduce(**{"X": points, **SMALL_EXPERIMENT, **changes}, out="resumed")


def test_reproduce_on_digits_shows_published_ratio(points, monkeypatch):
    monkeypatch.setattr(result_tables, "find_spec", lambda name: None)
    text = run_cli("reproduce --out digits --methods det --alphas 0.1 --ks= --runs 1").stdout
    assert "| 1.016 |" in text and "lakm_scale[plot]" in text

    Path("unrelated").mkdir()
    Path("unrelated/table.md").write_text("notes")
    assert "was not modified" in run_cli("reproduce --out unrelated").stderr
    assert [path.read_text() for path in Path("unrelated").iterdir()] == ["notes"]
    assert "methods must be one of" in run_cli("reproduce --out new --methods best").stderr


@pytest.mark.slow
def test_reproduce_on_digits_matches_or_improves_published_ratios(tmp_path):
    rows = [
        row for row in reproduce(out=tmp_path / "out", methods=published_results.METHODS[1:])["rows"] if row["paper"]
    ]
    assert len(rows) == 49
    assert [row for row in rows if row["cost_ratio"] > row["paper"] + 0.02] == []
