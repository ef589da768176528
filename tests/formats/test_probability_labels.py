"""Predictions as class probabilities or one-hot rows, against their arg-max."""

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError, LearningAugmentedKMeans
from lakm_scale.dataset.input import probabilities as probability_matrix
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.pipeline.inputs import open_input
from lakm_scale.pipeline.job_options import DEFAULT_JOB_OPTIONS, open_job_context

RNG = np.random.default_rng(0)
POINTS = RNG.random((40, 3))
PROBABILITIES = RNG.dirichlet(np.ones(3), 40).astype(np.float32)
LABELS = PROBABILITIES.argmax(axis=1)
CLASSES = np.array(["owl", "cat", "dog"])
IDS = [f"r{index}" for index in range(40)]


def load_matrix(points, labels, **options):
    """Return the classes and all rows of the probabilities, as a job reads them."""
    with open_job_context(DEFAULT_JOB_OPTIONS) as context:
        matrix = open_input(context, points, labels, read_options=ReadOptions(**options)).load_probabilities()
        rows = np.array(matrix.read(0, len(POINTS)))
        indices = RNG.integers(len(rows), size=25)
        np.testing.assert_array_equal(matrix.take(indices), rows[indices])
        return matrix.classes.tolist(), rows


@pytest.mark.parametrize(
    "wrap",
    [
        np.asarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda rows: da.from_array(rows, (7, 2)),
        lambda rows: pd.Series(list(rows)),
        lambda rows: pa.array(list(rows)),
    ],
)
def test_probabilities_in_memory(tmp_path, wrap):
    assert_store_contains(convert_to_store(POINTS, tmp_path, labels=wrap(PROBABILITIES)), POINTS, LABELS)
    classes, rows = load_matrix(POINTS, wrap(PROBABILITIES))
    assert classes == [0, 1, 2]
    np.testing.assert_array_equal(rows, PROBABILITIES)


def test_one_hot_columns_name_the_classes(tmp_path):
    one_hot = pd.get_dummies(CLASSES[LABELS])
    one_hot.to_csv(tmp_path / "labels.csv", index=False)
    for labels in (one_hot, tmp_path / "labels.csv"):
        assert_store_contains(convert_to_store(POINTS, tmp_path, labels=labels), POINTS, CLASSES[LABELS])


def test_probability_files(tmp_path):
    np.save(tmp_path / "p0.npy", PROBABILITIES[:15])
    np.save(tmp_path / "p1.npy", PROBABILITIES[15:])
    np.savetxt(tmp_path / "rows.txt", PROBABILITIES)
    pq.write_table(pa.table({"text": IDS, "scores": list(PROBABILITIES)}), tmp_path / "lists.parquet")
    for name in ("p*.npy", "rows.txt", "lists.parquet#scores"):
        assert_store_contains(convert_to_store(POINTS, tmp_path, labels=tmp_path / name), POINTS, LABELS)
        np.testing.assert_array_equal(load_matrix(POINTS, tmp_path / name)[1], PROBABILITIES)
    np.save(tmp_path / "p1.npy", np.eye(4)[LABELS[15:]])
    with pytest.raises(InputError, match="same classes"):
        convert_to_store(POINTS, tmp_path, labels=tmp_path / "p*.npy")


def test_probabilities_are_joined_by_id(tmp_path, monkeypatch):
    monkeypatch.setattr(probability_matrix, "_WINDOW_BYTES", 100)
    frame = pd.DataFrame(PROBABILITIES, columns=CLASSES).assign(id=IDS)[1:].sample(frac=1, random_state=0)
    frame.to_parquet(tmp_path / "labels.parquet", index=False)
    points = pd.DataFrame({"id": IDS, "embedding": list(POINTS)})
    classes, rows = load_matrix(points, tmp_path / "labels.parquet", id_column="id")
    assert classes == CLASSES.tolist()
    np.testing.assert_array_equal(rows, np.vstack([np.zeros(3), PROBABILITIES[1:]]))


def test_zero_nan_and_masked_rows_have_no_prediction(tmp_path):
    rows = np.ma.array(PROBABILITIES, copy=True)
    rows[0] = 0
    rows[1] = np.nan
    rows[2] = np.ma.masked
    assert_store_contains(convert_to_store(POINTS, tmp_path, labels=rows), POINTS, [None] * 3 + list(LABELS[3:]))
    assert not load_matrix(POINTS, rows)[1][:3].any()


@pytest.mark.parametrize(
    ("scale", "cause"),
    [(1.06, "row 9 sums to 1.06"), (-1, "row 9 has the negative value"), ([1, np.nan, np.nan], "row 9 sums to 0.")],
)
def test_scores_that_are_not_probabilities(tmp_path, scale, cause):
    scores = PROBABILITIES.copy()
    scores[8] *= 1.04
    scores[9] *= scale
    with pytest.raises(InputError, match=cause):
        convert_to_store(POINTS, tmp_path, labels=scores)


def test_weights_are_never_probabilities(tmp_path):
    np.save(tmp_path / "weights.npy", PROBABILITIES)
    for weights in (PROBABILITIES, tmp_path / "weights.npy"):
        with pytest.raises(InputError, match="one value for each row"):
            LearningAugmentedKMeans(method="mean").fit(POINTS, LABELS, sample_weight=weights)
