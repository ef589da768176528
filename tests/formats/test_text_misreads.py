"""Stray quotes, missing-value markers among labels, and integers that float64 would round."""

import csv

import numpy as np
import pandas as pd
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError
from lakm_scale.formats.text import text_file

POINTS = np.random.default_rng(0).normal(size=(1500, 2)).round(4)


def write_table(tmp_path, cells, name="title", index=0, delimiter="\t", ending="\n"):
    """Write POINTS with one column of text, exactly as given."""
    rows = [["a", "b"], *([str(value) for value in row] for row in POINTS[: len(cells)])]
    for row, cell in zip(rows, [name, *cells], strict=True):
        row.insert(index, cell)
    path = tmp_path / "table.csv"
    path.write_bytes("".join(delimiter.join(row) + ending for row in rows).encode())
    return path


@pytest.mark.parametrize(("index", "delimiter", "ending"), [(0, "\t", "\n"), (1, ",", "\r\n"), (2, " ", "\r")])
@pytest.mark.parametrize(("first", "last"), [(0, 1), (0, 400), (5, 1400), (1200, 1201), (1498, 1499)])
def test_stray_quotes_are_refused_and_read_without_quoting(
    tmp_path, monkeypatch, index, delimiter, ending, first, last
):
    monkeypatch.setattr(text_file, "READ_BLOCK_BYTES", 4000)
    titles = ["word"] * len(POINTS)
    titles[first] = '"the'
    titles[last] = 'said"'
    path = write_table(tmp_path, titles, index=index, delimiter=delimiter, ending=ending)
    with pytest.raises(InputError, match=f"line {first + 2:,} has a quote that joins .*--no-quotes"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, quotes=False, id_column="title"), POINTS, ids=titles)


def test_stray_quotes_after_max_rows_are_ignored(tmp_path):
    path = write_table(tmp_path, ["word"] * 20 + ['"the', 'said"'])
    assert_store_contains(convert_to_store(path, tmp_path, max_rows=20), POINTS[:20])


def test_stray_quote_in_header_is_refused(tmp_path):
    path = write_table(tmp_path, ["word", 'said"', *["word"] * 8], name='"title', index=2)
    with pytest.raises(InputError, match="header has a quote"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, quotes=False), POINTS[:10])


def test_quote_that_merges_rows_into_a_title_is_refused(tmp_path):
    (tmp_path / "t.tsv").write_text('"the\t0.5\t1.5\tx\ny\t0.5\t1.5\tsaid"\n' + "x\t0.5\t1.5\ty\n" * 8)
    with pytest.raises(InputError, match="--no-quotes"):
        convert_to_store(tmp_path / "t.tsv", tmp_path)
    assert_store_contains(convert_to_store(tmp_path / "t.tsv", tmp_path, quotes=False), np.tile([0.5, 1.5], (10, 1)))


@pytest.mark.parametrize("row", [0, 1, 9])
def test_unclosed_quote_names_the_option(tmp_path, row):
    path = write_table(tmp_path, ['"' if index == row else "word" for index in range(10)])
    with pytest.raises(InputError, match="--no-quotes"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, quotes=False), POINTS[:10])


@pytest.mark.parametrize("index", range(3))
def test_multiline_fields_written_by_pandas_are_read(tmp_path, index):
    notes = ["one\ntwo", "red, green, blue\ncat, dog, emu", 'a "b"\r\n\r\nc', "1\n2\n3", "plain"] * 300
    frame = pd.DataFrame(POINTS, columns=["a\n(kg)", "b"])
    frame.insert(index, "note", notes)
    frame.to_csv(tmp_path / "table.csv", index=False)
    assert_store_contains(convert_to_store(tmp_path / "table.csv", tmp_path, id_column="note"), POINTS, ids=notes)


def test_field_that_contains_rows_is_read_on_request(tmp_path):
    path = write_table(tmp_path, ["word"] * 9 + ['"x\t1\t2\ny"'])
    with pytest.raises(InputError, match="quotes=True"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, quotes=True), POINTS[:10])


def test_stray_quotes_in_label_file_are_refused(tmp_path):
    (tmp_path / "labels.csv").write_text('label\ncat\n"big\ndog\nsmall"\ncat\n')
    with pytest.raises(InputError, match="line 3 has a quote"):
        convert_to_store(POINTS[:3], tmp_path, labels=tmp_path / "labels.csv")


@pytest.mark.parametrize("marker", ["NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", "?"])
def test_unquoted_markers_are_missing_labels(tmp_path, caplog, marker):
    path = write_table(tmp_path, ["cat", marker, f'"{marker}"', "none", "Na"], name="label")
    assert_store_contains(
        convert_to_store(path, tmp_path, label_column="label"), POINTS[:5], ["cat", None, marker, "none", "Na"]
    )
    assert f"{marker!r} are read as having no prediction" in caplog.text
    assert f"{marker!r} are read as a class" in caplog.text


@pytest.mark.parametrize(("quoting", "expected"), [(csv.QUOTE_ALL, None), (csv.QUOTE_NONNUMERIC, "NA")])
def test_quotes_make_a_class_unless_numbers_are_quoted_too(tmp_path, quoting, expected):
    pd.DataFrame({"a": POINTS[:3, 0], "label": ["cat", "NA", "dog"]}).to_csv(tmp_path / "t.csv", quoting=quoting)
    assert_store_contains(
        convert_to_store(tmp_path / "t.csv", tmp_path, label_column="label"), POINTS[:3, :1], ["cat", expected, "dog"]
    )


@pytest.mark.parametrize(
    ("option", "expected"),
    [("", ["cat", "NA", "-", "-"]), ("-", ["cat", "NA", None, None]), (["NA", "-"], ["cat", None, None, None])],
)
def test_missing_labels_replaces_the_markers(tmp_path, option, expected):
    path = write_table(tmp_path, ["cat", "NA", "-", '"-"'], name="label")
    assert_store_contains(
        convert_to_store(path, tmp_path, label_column="label", missing_labels=option), POINTS[:4], expected
    )


def test_missing_labels_option_keeps_numeric_labels_numeric(tmp_path):
    path = write_table(tmp_path, ["1", "unknown", "2"], name="label")
    store = convert_to_store(path, tmp_path, label_column="label", missing_labels="unknown")
    assert_store_contains(store, POINTS[:3], [1, None, 2])


@pytest.mark.parametrize("labels", [["US", "DE", "NA"], ["EU", "APAC", "NA"], ["Mild", "Severe", "None"]])
def test_marker_spelled_like_the_classes_is_ambiguous(tmp_path, labels):
    path = write_table(tmp_path, labels, name="label")
    with pytest.raises(InputError, match=f"line 4 has the label '{labels[2]}'.*--missing-labels"):
        convert_to_store(path, tmp_path, label_column="label")
    assert_store_contains(convert_to_store(path, tmp_path, label_column="label", missing_labels=""), POINTS[:3], labels)
    expected = [*labels[:2], None]
    assert_store_contains(
        convert_to_store(path, tmp_path, label_column="label", missing_labels=labels[2]), POINTS[:3], expected
    )
    path = write_table(tmp_path, [f'"{labels[0]}"', f'"{labels[1]}"', labels[2]], name="label")  # as R writes it
    assert_store_contains(convert_to_store(path, tmp_path, label_column="label"), POINTS[:3], expected)


@pytest.mark.parametrize("later_label", ["cat", 7])
def test_label_type_is_inferred_after_many_missing_markers(tmp_path, later_label):
    path = write_table(tmp_path, ["NA"] * 1400 + [str(later_label)] * 100, name="label")
    assert_store_contains(
        convert_to_store(path, tmp_path, label_column="label"), POINTS, [None] * 1400 + [later_label] * 100
    )


@pytest.mark.parametrize("header", [[], ["label"]])
@pytest.mark.parametrize("marker_count", [1, 200])
def test_markers_in_label_file_are_missing_labels(tmp_path, header, marker_count):
    labels = ["cat", "dog", "cat", *["NA"] * marker_count, "dog"]
    with open(tmp_path / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([label] for label in header + labels)
    store = convert_to_store(POINTS[: len(labels)], tmp_path, labels=tmp_path / "labels.csv")
    assert_store_contains(store, POINTS[: len(labels)], [None if label == "NA" else label for label in labels])


def test_label_file_with_excel_delimiter_line_is_read(tmp_path):
    (tmp_path / "labels.csv").write_text("sep=;\nid;label\nd0;cat\nd1;dog\n")
    assert_store_contains(
        convert_to_store(POINTS[:2], tmp_path, labels=tmp_path / "labels.csv"), POINTS[:2], ["cat", "dog"]
    )


def test_integer_features_are_rounded_only_on_request(tmp_path):
    exact = [2**53 - 1, 2**53, 2**60, -(2**53) - 2]
    store = convert_to_store(write_table(tmp_path, list(map(str, exact))), tmp_path, columns="all")
    assert_store_contains(store, np.c_[np.array(exact, float), POINTS[:4]])
    path = write_table(tmp_path, ["1", str(2**53 + 1)])
    with pytest.raises(InputError, match=r"line 3 has 9007199254740993 .*--dtype float64"):
        convert_to_store(path, tmp_path, columns="all")
    assert_store_contains(
        convert_to_store(path, tmp_path, columns="all", dtype="float64"), np.c_[[1, 2.0**53], POINTS[:2]]
    )
