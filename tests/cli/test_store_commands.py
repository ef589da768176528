"""The commands that write and inspect stores."""

import gzip
import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from support.stores import assert_store_contains

from lakm_scale import open_store
from lakm_scale.cli import main


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("id;a;b;weight;kind\nr1;0,5;1,5;2,5;cat\nr2;3,5;4,5;5,5;dog\n")
    (tmp_path / "plain.csv.gz").write_bytes(gzip.compress(b"1.0e+00,0.5,1.5\n0.0e+00,2.5,3.5\n"))


def run_cli(command_line, exit_code=0):
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_convert_and_info_print_detected_table_metadata():
    output = run_cli(
        "convert rows.csv store --id-column id --label-column -1 --drop-columns weight --dtype float32"
    ).stdout
    lines = dict(re.split(r"  +", line) for line in output.splitlines())
    assert lines.items() >= {
        ("rows", "2 in 1 segment"),
        ("features", "2 float32"),
        ("feature columns", "a, b"),
        ("label column", "kind"),
        ("id column", "id"),
        ("dropped columns", "weight"),
        ("text", "a header, delimiter ';', decimal mark ','"),
    }
    assert run_cli("info store").stdout == output
    assert json.loads(run_cli("info store --json").stdout)["classes"] == ["cat", "dog"]


def test_convert_append_regroup_and_verify_in_sequence():
    points = np.array([[0.5, 1.5], [2.5, 3.5]])
    run_cli("convert plain.csv.gz store --label-column 0")
    assert_store_contains(open_store("store"), points, [1, 0])
    assert json.loads(run_cli("append plain.csv.gz store --columns 1-2 --max-rows 1 --json").stdout)["null_labels"] == 1
    np.save("new.npy", [7, 8, 7])
    run_cli("regroup store --labels new.npy")
    assert_store_contains(open_store("store"), points[[0, 1, 0]], [7, 8, 7])
    assert "8 chunks match" in run_cli("verify store").stdout


def test_regroup_accepts_label_file_flags(tmp_path):
    run_cli("convert plain.csv.gz store --label-column 0")
    (tmp_path / "new.csv").write_text("label\nunknown\ncat\n")
    result = run_cli("regroup store --labels new.csv#label --missing-labels unknown --shard-order natural --json")
    store_info = json.loads(result.stdout)
    assert (store_info["classes"], store_info["null_labels"]) == (["cat"], 1)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("convert missing.npy store", "no such file"),
        ("convert plain.csv.gz store", "--label-column"),
        ("convert rows.csv store --label-column kin", "no column 'kin'"),
        ("convert rows.csv memory://store", "a local path or an s3:// URL"),
        ("append rows.csv store", "does not exist"),
        ("info rows.csv", "not a store"),
        ("verify store", "does not exist"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(tmp_path, command_line, message):
    result = run_cli(command_line, exit_code=1)
    assert message in result.stderr
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain.csv.gz", "rows.csv"]
