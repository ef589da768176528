"""JSON Lines, word2vec and GloVe."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError
from lakm_scale.formats.lines import line_table
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.text import text_file

POINTS = np.random.default_rng(0).normal(size=(40, 3))
LABELS = ["émeu", "2024-01-01", "cat", "dog"] * 10
WORDS = ['"', "the", "1984", ". . .", "a,b", "NA", "é\xa0é", *(f"w{index}" for index in range(33))]
RECORDS = [
    {"id": 2**62 + index, "kind": label, "embedding": row}
    for index, (label, row) in enumerate(zip(LABELS, POINTS.tolist(), strict=True))
]
WORD_LINES = [f"{word} {' '.join(map(repr, row))} " for word, row in zip(WORDS, POINTS.tolist(), strict=True)]


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(text_file, "READ_BLOCK_BYTES", 500)
    monkeypatch.setattr(line_table, "_SAMPLE_LINES", 4)


def write_lines(path, lines, ending="\n", encoding="utf-8"):
    texts = (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
    data = ending.join(texts).encode(encoding)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize(
    ("name", "ending", "encoding", "options"),
    [
        ("rows.jsonl", "\n", "utf-8", {}),
        ("rows.json.gz", "\r\n\r\n", "utf-8-sig", {"n_jobs": 1}),
        ("rows.ndjson", "\r", "utf-16", {"encoding": "utf-16"}),
    ],
)
def test_json_lines(tmp_path, name, ending, encoding, options):
    path = write_lines(tmp_path / name, RECORDS, ending, encoding)
    store = convert_to_store(path, tmp_path, label_column="kind", id_column="id", **options)
    assert_store_contains(store, POINTS, LABELS, [record["id"] for record in RECORDS])


def test_json_types_that_change_after_the_first_lines(tmp_path):
    points = np.vstack([np.rint(POINTS[:20]), POINTS[20:]])
    labels = [None] * 20 + LABELS[20:]
    records = [
        {"id": 2**62 + index, "label": label, "note": [1, "a", {}][index % 3], "x": [int(value) for value in row]}
        for index, (label, row) in enumerate(zip(labels, points, strict=True))
    ]
    for record, row in zip(records[20:], points[20:].tolist(), strict=True):
        record.update(x=row, extra=1)
    store = convert_to_store(write_lines(tmp_path / "a.jsonl", records), tmp_path, label_column="label", id_column="id")
    assert_store_contains(store, points, labels, [record["id"] for record in records])


def test_json_nan_as_python_writes_it(tmp_path):
    records = [{"kind": np.nan, "x": [-np.inf, 1, np.nan]}, *({"kind": 'a "NaN', "x": row} for row in POINTS.tolist())]
    store = convert_to_store(
        write_lines(tmp_path / "a.jsonl", records), tmp_path, label_column="kind", on_nonfinite="skip"
    )
    assert_store_contains(store, np.vstack([[np.nan, 1, np.nan], POINTS]), [None, *['a "NaN'] * 40])


def test_json_lines_of_arrays_and_scalars(tmp_path):
    points = write_lines(tmp_path / "points.jsonl", POINTS.tolist())
    labels = write_lines(tmp_path / "labels.jsonl", map(json.dumps, LABELS))
    assert_store_contains(convert_to_store(points, tmp_path, labels=labels), POINTS, LABELS)


def test_json_shards_may_omit_a_key_but_not_rename_it(tmp_path):
    write_lines(tmp_path / "part0.jsonl", RECORDS[:20])
    write_lines(tmp_path / "part1.jsonl", [{"embedding": row} for row in POINTS[20:].tolist()])
    store = convert_to_store(tmp_path / "part*", tmp_path, label_column="kind")
    assert_store_contains(store, POINTS, LABELS[:20] + [None] * 20)
    write_lines(tmp_path / "part1.jsonl", [{"id": 1, "Kind": "cat", "embedding": [1, 2, 3]}])
    with pytest.raises(InputError, match="same columns"):
        convert_to_store(tmp_path / "part*", tmp_path, label_column="kind")


@pytest.mark.parametrize("line_index", [2, 30])
@pytest.mark.parametrize("line", ['{"embedding": [1, 2', '{"kind": "ca', "[1, 2, 3]", "text"])
def test_invalid_json_line(tmp_path, line, line_index):
    path = write_lines(tmp_path / "rows.jsonl", [*RECORDS[:line_index], line, *RECORDS[line_index:]])
    with pytest.raises(InputError, match=rf"rows\.jsonl: line {line_index + 1} "):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, max_rows=line_index), POINTS[:line_index])


@pytest.mark.parametrize("options", [{}, {"orient": "records"}, {"orient": "records", "indent": 2}])
def test_json_document_is_refused_with_a_remedy(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"embedding": (np.rint(8 * POINTS) / 8 + 1).tolist()}).to_json("rows.json", **options)
    with pytest.raises(InputError, match="one JSON document") as error:
        convert_to_store("rows.json", tmp_path)
    exec(str(error.value).rpartition(": ")[2].rstrip("."), {"pandas": pd, "path": "rows.json"})
    assert_store_contains(convert_to_store("new.jsonl", tmp_path), np.rint(8 * POINTS) / 8 + 1)


def test_json_sidecars_of_other_shards_are_skipped(tmp_path):
    (tmp_path / "shards").mkdir()
    write_lines(tmp_path / "shards/part0.jsonl", RECORDS)
    assert_store_contains(convert_to_store(tmp_path / "shards", tmp_path), POINTS)
    np.save(tmp_path / "shards/part0.npy", -POINTS)
    assert_store_contains(convert_to_store(tmp_path / "shards", tmp_path), -POINTS)


@pytest.mark.parametrize(
    ("name", "header", "options"),
    [
        ("words.vec", ["40 3"], {}),
        ("vectors.txt", ["40 3"], {}),
        ("glove.6B.3d.txt.gz", [], {}),
        ("vectors.txt", [], {"format": "glove"}),
    ],
)
def test_word_vectors(tmp_path, name, header, options):
    path = write_lines(tmp_path / name, [*header, *WORD_LINES], "\r\n")
    assert_store_contains(convert_to_store(path, tmp_path, **options), POINTS, ids=WORDS)


def test_word_tokenizer_equals_the_general_parser(tmp_path):
    (reader,) = open_readers(write_lines(tmp_path / "words.vec", WORD_LINES), ReadOptions())
    lines = [line for line in WORD_LINES if not line.startswith(". .")] + ["# 1 2 3", ",\t1e-3  -2 .5", ""]
    text = "\n".join(lines).encode()
    assert reader.table._parse_plain_lines(text, [1, 0]) == reader.table._parse_any_lines(text, [1, 0])


@pytest.mark.parametrize("line", ["word 1 2", "word 1 2 3 4", "word 1 2 3,5", "40 3"])
def test_invalid_word_line(tmp_path, line):
    path = write_lines(tmp_path / "words.vec", ["41 3", *WORD_LINES[:30], line, *WORD_LINES[30:]])
    with pytest.raises(InputError, match=r"words\.vec: line 32 "):
        convert_to_store(path, tmp_path)


def test_cropped_word2vec_file(tmp_path):
    path = write_lines(tmp_path / "words.vec", ["1000 3", *WORD_LINES])
    with pytest.raises(InputError, match=r"declares 1,000 rows.*max_rows=40"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, max_rows=40), POINTS, ids=WORDS)


def test_vec_file_without_words(tmp_path):
    np.savetxt(tmp_path / "points.vec", POINTS)
    with pytest.raises(InputError, match="format='csv'"):
        convert_to_store(tmp_path / "points.vec", tmp_path)
    assert_store_contains(convert_to_store(tmp_path / "points.vec", tmp_path, format="csv"), POINTS)
