"""`append` and `regroup`."""

import numpy as np
import pandas as pd
import pytest
from support.stores import assert_store_contains, read_file_tree

from lakm_scale import InputError, LearningAugmentedKMeans, StoreError, append, convert, open_store, regroup
from lakm_scale.store.reader import make_replacement_check

SMALL_BUDGET = {"memory_limit": "1MB"}
COLUMN_OPTIONS = {"id_column": "id", "label_column": "label", **SMALL_BUDGET}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    labels = [*rng.choice(["cat", "dog"], 2000), *rng.choice(["ant", "dog", None], 1000)]
    return pd.DataFrame({"id": [f"r{i}" for i in range(3000)], "a": rng.random(3000), "b": 0.5, "label": labels})


@pytest.fixture
def store(frame, tmp_path):
    return convert(frame[:2000], tmp_path / "store", **COLUMN_OPTIONS)


def assert_store_contains_frame(store, frame, labels=None):
    labels = [label if isinstance(label, str) else None for label in frame["label"]] if labels is None else labels
    assert_store_contains(store, frame[["a", "b"]].to_numpy(), labels, frame["id"])


def test_append_leaves_existing_chunks_unchanged(store, frame):
    before = read_file_tree(store.path)
    appended = append(frame[2000:], store, **COLUMN_OPTIONS)
    assert_store_contains_frame(appended, frame)
    assert dict(zip(appended.classes, appended.counts, strict=True)) == frame["label"].value_counts().to_dict()
    assert appended.verify()
    assert {name for name, data in before.items() if read_file_tree(store.path)[name] != data} == {"zarr.json"}


def test_append_equals_conversion_of_both_shards(tmp_path):
    points = np.random.default_rng(0).random((20, 3))
    labels = np.arange(20) % 3
    for index in range(2):
        np.save(tmp_path / f"{index}.npy", points[10 * index :][:10])
    convert(tmp_path / "0.npy", tmp_path / "grown", labels=labels[:10])
    appended_store = append(tmp_path / "1.npy", tmp_path / "grown", labels=labels[10:])
    expected = convert(tmp_path / "*.npy", tmp_path / "expected", labels=labels)
    assert read_file_tree(appended_store.path) == read_file_tree(expected.path)


def test_append_of_text_ids_casts_integer_ids(frame, tmp_path):
    integer_id_frame = frame.assign(id=[*range(2000), *frame["id"][2000:]])
    convert(integer_id_frame[:2000].astype({"id": int}), tmp_path / "store", **COLUMN_OPTIONS)
    store = append(frame[2000:], tmp_path / "store", **COLUMN_OPTIONS)
    assert_store_contains_frame(store, integer_id_frame.astype({"id": str}))
    assert_store_contains_frame(regroup(store, frame["label"]), integer_id_frame.astype({"id": str}))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows.assign(c=0.5), COLUMN_OPTIONS, "3 float64 features"),
        (lambda rows: rows.astype({"a": "f4", "b": "f4"}), COLUMN_OPTIONS, "--dtype float64"),
        (lambda rows: rows, COLUMN_OPTIONS | {"columns": "b,a"}, "same order"),
        (lambda rows: rows.assign(label=1), COLUMN_OPTIONS, "all numbers or all text"),
        (lambda rows: rows.assign(b=[0.5] * 999 + [np.nan]), COLUMN_OPTIONS, "row 999"),
        (lambda rows: rows, {"columns": "a,b"}, "id_column"),
    ],
)
def test_append_failure_changes_nothing(store, frame, tmp_path, change, options, message):
    before = read_file_tree(tmp_path)
    with pytest.raises(InputError, match=message):
        append(change(frame[2000:].reset_index(drop=True)), store, **options)
    assert read_file_tree(tmp_path) == before


def test_append_rejects_other_unicode_form_of_existing_label(tmp_path):
    store = convert(np.eye(2), tmp_path / "store", labels=["caf\xe9", "tea"])
    with pytest.raises(InputError, match=r"'caf\\xe9' and 'cafe\\u0301'"):
        append(np.eye(2), store, labels=["cafe\u0301", "tea"])
    assert len(open_store(store.path).points) == 2


def test_append_can_be_retried_after_manifest_failure(store, frame, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr("lakm_scale.conversion.commit.write_manifest", raise_disk_full)
        append(frame[2000:][::-1], store, **COLUMN_OPTIONS)
    assert (store.location / f"segments/{len(store.segments)}").exists()
    assert_store_contains_frame(open_store(store.path), frame[:2000])
    assert_store_contains_frame(append(frame[2000:], store, **COLUMN_OPTIONS), frame)


def test_regroup_equals_converting_with_the_new_labels(tmp_path):
    rng = np.random.default_rng(0)
    points = rng.random((6000, 3))
    old, new = rng.integers(9, size=(2, 6000))
    points[5] = np.nan
    for index in range(2):
        np.save(tmp_path / f"{index}.npy", points[3000 * index :][:3000])
    options = {"on_nonfinite": "skip", **SMALL_BUDGET}
    store = convert(tmp_path / "*.npy", tmp_path / "old", labels=old, **options)
    expected = read_file_tree(convert(tmp_path / "*.npy", tmp_path / "new", labels=new, **options).path)
    before = read_file_tree(store.path)
    assert read_file_tree(regroup(store, new, out=tmp_path / "copy", **SMALL_BUDGET).path) == expected
    assert read_file_tree(store.path) == before
    assert read_file_tree(regroup(store, new, **SMALL_BUDGET).path) == expected


def test_regroup_takes_label_file_options(tmp_path):
    store = convert(np.eye(3), tmp_path / "store")
    pd.DataFrame({"label": ["US", "DE", "NA"]}).to_csv(tmp_path / "labels.csv", index=False)
    assert regroup(store, tmp_path / "labels.csv", missing_labels="").classes.tolist() == ["DE", "NA", "US"]
    with pytest.raises(TypeError, match="max_rows"):
        regroup(store.path, tmp_path / "labels.csv", max_rows=2)


def test_regroup_keeps_ids(store, frame):
    assert_store_contains_frame(regroup(store, np.arange(2000) % 7), frame[:2000], np.arange(2000) % 7)


def test_regroup_failure_changes_nothing(store, tmp_path):
    (tmp_path / "store/segments/2/points/c.0.0").unlink()
    before = read_file_tree(tmp_path)
    with pytest.raises(InputError, match="1,999 values"):
        regroup(store, np.zeros(1999))
    with pytest.raises(StoreError, match=r"segments/2/points/c\.0\.0"):
        regroup(store, np.zeros(2000))
    assert read_file_tree(tmp_path) == before


def test_store_as_source_keeps_labels_and_ids(store, frame, tmp_path):
    assert_store_contains_frame(convert(store.path, tmp_path / "head", max_rows=900), frame[:900])
    other = convert(frame[2000:], tmp_path / "other", **COLUMN_OPTIONS)
    assert_store_contains_frame(append(other, store), frame)


def test_replacement_check_ignores_append(store, frame):
    check = make_replacement_check(store)
    appended = append(frame[2000:], store, **COLUMN_OPTIONS)
    check()
    regroup(appended, frame["label"])
    with pytest.raises(StoreError, match="was replaced"):
        check()


def test_fit_fails_if_store_is_replaced(tmp_path):
    points = np.random.default_rng(0).random((6000, 4), "f4")
    labels = np.arange(6000) % 3
    store = convert(points, tmp_path / "store", labels=labels, **SMALL_BUDGET)
    replacements = [points + 100]

    def replace_store(event):
        if event.rows and replacements:
            convert(replacements.pop(), store.path, labels=labels, overwrite=True, **SMALL_BUDGET)

    with pytest.raises(StoreError, match="was replaced"):
        LearningAugmentedKMeans(method="mean", n_jobs=1, progress=replace_store).fit(
            store, labels_out=tmp_path / "labels"
        )
    assert not (tmp_path / "labels").exists()


def test_lazy_arrays_fail_if_store_is_replaced(tmp_path):
    points = np.random.default_rng(0).random((600, 4), "f4")
    labels = np.arange(600) % 3
    store = convert(points, tmp_path / "store", labels=labels)
    lazy_arrays = (
        store.points,
        store.rows,
        store.cluster(1),
        LearningAugmentedKMeans(method="mean").fit(store).transform(store),
    )
    convert(points + 100, store.path, labels=labels, overwrite=True)
    for array in lazy_arrays:
        with pytest.raises(StoreError, match="was replaced"):
            array.compute()


@pytest.mark.parametrize("job", ["fit", "predict"])
def test_job_fails_if_input_file_is_replaced(tmp_path, job):
    points = np.random.default_rng(0).random((60_000, 4), "f4")
    file = tmp_path / "points.npy"
    other = tmp_path / "other.npy"
    np.save(file, points)
    np.save(other, points + 100)

    def replace_file(event):
        if event.rows and other.exists():
            other.replace(file)

    model = LearningAugmentedKMeans(2, n_jobs=1, memory_limit="8MB").fit(points[:100]).set_params(progress=replace_file)
    with pytest.raises(InputError, match="changed while it was being read"):
        getattr(model, job)(file)
