"""Export of centers and labels after fits and predictions on raw files, including the rows' ids."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from click.testing import CliRunner
from support.stores import assert_store_contains, encode_bin, encode_vecs

from lakm_scale import InputError, LearningAugmentedKMeans, convert, export, load_model, regroup
from lakm_scale.cli import main
from lakm_scale.store import export as store_export

POINTS = np.array([[0, 0.1], [0, 0.3], [0, 10.1], [0, 10.3], [0, 0.2]])
IDS = ["=cmd", "é", "007", "d", "e"]
FRAME = pd.DataFrame({"id": IDS, "a": POINTS[:, 0], "b": POINTS[:, 1], "label": ["=1+1", "=1+1", "dog", "dog", None]})
EXPECTED_LABELS = ["=1+1", "=1+1", "dog", "dog", "=1+1"]
COLUMN_FLAGS = "--id-column id --label-column label --columns a,b"


def run_cli(command_line, exit_code=0):
    result = CliRunner().invoke(main, command_line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture(autouse=True)
def fit_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(store_export, "_BATCH_ROWS", 2)
    FRAME.to_csv("rows.csv", index=False)
    run_cli(f"fit rows.csv --method mean --out model {COLUMN_FLAGS}")


def read_columns(path):
    if path.endswith(".npy"):
        array = np.load(path)
        return {name: array[name].tolist() for name in array.dtype.names} if array.dtype.names else {"label": [*array]}
    if path.endswith(".zarr"):
        return {name: array.values.tolist() for name, array in xarray.open_zarr(path, consolidated=False).items()}
    return (pd.read_parquet(path) if path.endswith(".parquet") else pd.read_csv(path)).to_dict("list")


@pytest.mark.parametrize("suffix", ["parquet", "npy", "zarr"])
def test_export_labels_with_text_ids(suffix):
    assert "5 rows with ids" in run_cli(f"export model --labels out.{suffix}")
    assert read_columns(f"out.{suffix}") == {"id": IDS, "label": EXPECTED_LABELS}
    assert_store_contains(convert(POINTS, "store", labels=f"out.{suffix}"), POINTS, EXPECTED_LABELS)
    assert "--overwrite" in run_cli(f"export model --labels out.{suffix}", exit_code=1)
    run_cli(f"export model --labels out.{suffix} --overwrite")


def test_export_csv_escapes_formulas():
    run_cli("export model --labels out.csv --centers centers.csv")
    assert read_columns("out.csv") == {
        "id": ["'=cmd", *IDS[1:]],
        "label": [label.replace("=", "'=") for label in EXPECTED_LABELS],
    }
    assert read_columns("centers.csv") == {"label": ["'=1+1", "dog"], "a": [0, 0], "b": pytest.approx([0.2, 10.2])}


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npy", "zarr"])
@pytest.mark.parametrize("with_ids", [False, True])
def test_export_integer_labels_with_skipped_row(suffix, with_ids):
    frame = FRAME.assign(id=[9, 8, 7, 6, 2**60], label=[5, 5, 300, 300, 5], a=[0, np.nan, 0, 0, 0])
    options = {"id_column": "id" if with_ids else None, "label_column": "label", "columns": "a,b"}
    model = LearningAugmentedKMeans(method="mean", on_nonfinite="skip").fit(frame, **options)
    export(model, labels=f"out.{suffix}")
    keys = {"id": [*frame["id"]]} if with_ids else {"row": [*range(5)]} if suffix in ("csv", "parquet") else {}
    assert read_columns(f"out.{suffix}") == keys | {"label": [5, -1, 300, 300, 5]}


@pytest.mark.parametrize("suffix", ["npy", "fvecs", "fbin", "csv", "tsv"])
def test_exported_centers_are_accepted_as_init(tmp_path, suffix):
    centers = load_model("model").cluster_centers_
    export("model", centers=f"c.{suffix}")
    if suffix in ("fvecs", "fbin"):
        centers = centers.astype("f4")
        assert (tmp_path / f"c.{suffix}").read_bytes() == (encode_vecs if suffix == "fvecs" else encode_bin)(centers)
    # The cluster without rows keeps its center.
    model = LearningAugmentedKMeans(method="mean", init=f"c.{suffix}").fit(POINTS[:2], [0, 0])
    np.testing.assert_array_equal(model.cluster_centers_[1], centers[1])


def test_ids_survive_store_deletion_and_second_save():
    run_cli(f"convert rows.csv store {COLUMN_FLAGS}")
    run_cli("fit store --method mean --out model --overwrite")
    shutil.rmtree("store")
    load_model("model").save("copy")
    shutil.rmtree("model")
    export("copy", labels="out.parquet")
    assert read_columns("out.parquet") == {"id": IDS, "label": EXPECTED_LABELS}
    assert zarr.open_array("copy/labels.zarr")[:].tolist() == [0, 0, 1, 1, 0]


def test_predictions_include_ids():
    FRAME[::-1].to_parquet("new.parquet")
    run_cli(f"predict model new.parquet --out direct.parquet {COLUMN_FLAGS}")
    run_cli(f"predict model new.parquet --out labels.zarr {COLUMN_FLAGS}")
    run_cli("export labels.zarr --labels exported.parquet")
    assert (
        read_columns("direct.parquet")
        == read_columns("exported.parquet")
        == {"id": IDS[::-1], "label": EXPECTED_LABELS[::-1]}
    )


def test_fit_of_raw_file_reports_dropped_columns():
    assert "left out of the features: 'id'" in run_cli("fit rows.csv --label-column label --columns a,b --out other")


def test_columns_in_another_order_are_refused():
    assert "feature 0 is 'b'" in run_cli("predict model rows.csv --columns b,a --out out.zarr", exit_code=1)


def test_regroup_accepts_labels_of_saved_model(tmp_path):
    run_cli(f"convert rows.csv store {COLUMN_FLAGS}")
    assert_store_contains(regroup("store", "model/labels.zarr"), POINTS, EXPECTED_LABELS, IDS)
    (tmp_path / "model/labels.zarr/c.0").unlink()
    with pytest.raises(InputError, match="lacks a chunk"):
        regroup("store", "model/labels.zarr")


@pytest.mark.parametrize("name", ["p.fvecs", "p.fbin", "p.npz", "p.txt.gz", "p.parquet", "p.h5", "p.zarr"])
def test_fit_and_predict_read_every_kind_of_reader(tmp_path, name):
    points = POINTS.astype("f4") + 0.5
    (tmp_path / "p.fvecs").write_bytes(encode_vecs(points))
    (tmp_path / "p.fbin").write_bytes(encode_bin(points))
    np.savez("p.npz", points)
    np.savetxt("p.txt.gz", points)
    pd.DataFrame({"v": list(points)}).to_parquet("p.parquet")
    zarr.create_array("p.zarr", data=points)
    with h5py.File("p.h5", "w") as file:
        file["train"] = points
    run_cli(f"fit {name} --labels rows.csv --method mean --out other")
    run_cli(f"predict other {name} --out out.npy")
    assert read_columns("out.npy") == {"label": EXPECTED_LABELS}
    np.testing.assert_allclose(np.load("other/centers.npy"), [[0.5, 0.7], [0.5, 10.7]], rtol=1e-6)


def test_fit_checks_label_count_of_each_shard():
    for index, n_labels in enumerate((4, 6)):
        np.save(f"x{index}.npy", POINTS)
        np.save(f"y{index}.npy", np.zeros(n_labels))
    assert "y0.npy has 4 values" in run_cli("fit x*.npy --labels y*.npy --out other", exit_code=1)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("export model", "No output was given"),
        ("export model --centers c.npy --labels out.xlsx", "must end in"),
        ("export model --centers c.npy --labels c.npy --overwrite", "must be different files"),
        ("export model --labels model/centers.npy --overwrite", "model, an input of this job"),
        ("export model/labels.zarr --centers c.npy", "has no centers"),
        ("export nowhere --labels out.csv", "not a saved model"),
    ],
)
def test_invalid_export_writes_nothing(tmp_path, command_line, message):
    assert message in run_cli(command_line, exit_code=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rows.csv"]
