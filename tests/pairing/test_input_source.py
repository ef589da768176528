"""An input is classified, listed and opened once."""

import os
from collections import Counter

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

from lakm_scale import InputError, LearningAugmentedKMeans, convert
from lakm_scale.formats import opening
from lakm_scale.io.storage.local import LocalStorage
from lakm_scale.store.input_source import InputKind, classify_column, classify_points

POINTS = np.random.default_rng(0).random((90, 2))
LABELS = np.arange(90) % 3


@pytest.fixture(autouse=True)
def write_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, rows in enumerate(np.split(np.arange(90), 3)):
        os.mkdir(f"day{index}")
        np.save(f"day{index}/points.npy", POINTS[rows])
        np.savetxt(f"points{index}.csv", POINTS[rows], delimiter=",")
        np.save(f"labels{index}.npy", LABELS[rows])


@pytest.mark.parametrize(
    ("make_points", "kind"),
    [
        (lambda: convert(POINTS, "store.zarr").path, InputKind.STORE),
        (lambda: "points*.csv", InputKind.FILES),
        (lambda: np.load("day0/points.npy", mmap_mode="r"), InputKind.MEMORY_MAP),
        (lambda: da.from_array(POINTS), InputKind.DASK_ARRAY),
        (lambda: dd.from_pandas(pd.DataFrame(POINTS), npartitions=2), InputKind.DASK_FRAME),
        (lambda: zarr.array(POINTS), InputKind.CHUNKED_ARRAY),
        (lambda: pd.DataFrame(POINTS), InputKind.IN_MEMORY),
        (POINTS.tolist, InputKind.IN_MEMORY),
    ],
)
def test_classify_points_returns_kind(make_points, kind):
    source = classify_points(make_points())
    assert source.kind is kind
    assert source.is_loaded == (kind is InputKind.IN_MEMORY)
    assert (source.snapshot.fingerprint is not None) == (kind in (InputKind.STORE, InputKind.FILES))
    assert classify_points(source) is source


def test_classify_column_distinguishes_paths_from_text_labels():
    assert classify_column(["labels0.npy", "labels1.npy"], "y").kind is InputKind.FILES
    assert classify_column(["cat", "dog"], "y").kind is InputKind.IN_MEMORY
    assert classify_column(None, "y") is None


@pytest.mark.parametrize("pattern", ["day*", "**/day?"])
def test_output_inside_matched_directory_is_refused(pattern):
    with pytest.raises(InputError, match=r"is inside .*day1, an input"):
        convert(pattern, "day1/store.zarr")
    assert len(convert(f"{pattern}/*.npy", "day1/store.zarr")) == 90


@pytest.mark.parametrize("pattern", ["day*/points.npy", "points*.csv"])
@pytest.mark.parametrize("job", ["fit", "convert"])
def test_job_lists_files_and_opens_headers_once(monkeypatch, job, pattern):
    expanded_patterns = Counter()
    opened_files = Counter()
    expand_glob = LocalStorage.glob
    open_file = opening.open_file

    def count_glob(storage, glob_pattern):
        expanded_patterns[os.path.relpath(glob_pattern)] += 1
        return expand_glob(storage, glob_pattern)

    def count_open(file, *arguments):
        opened_files[file.name] += 1
        return open_file(file, *arguments)

    monkeypatch.setattr(LocalStorage, "glob", count_glob)
    monkeypatch.setattr(opening, "open_file", count_open)
    if job == "fit":
        LearningAugmentedKMeans(method="mean").fit(pattern, "labels*.npy", labels_out="out.zarr")
    else:
        convert(pattern, "out.zarr", labels="labels*.npy")
    assert expanded_patterns == {pattern: 1, "labels*.npy": 1}
    assert [count for name, count in opened_files.items() if "points" in os.path.basename(name)] == [1, 1, 1]
