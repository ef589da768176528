"""Every text dialect converts to the same store as the canonical CSV, or raises an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError

POINTS = np.random.default_rng(0).normal(size=(12, 3)).round(4)
LABELS = ["café", "Zoë", "Na"] * 4
FRAME = pd.DataFrame(POINTS, columns=["a", "b", "c"]).assign(label=LABELS)
CANONICAL_CSV = FRAME.to_csv(index=False)
LINES = CANONICAL_CSV.splitlines(keepends=True)


def convert_text(tmp_path, content, **options):
    (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return convert_to_store(tmp_path / "table.csv", tmp_path, **options)


EQUIVALENT_FILES = {
    "clean": CANONICAL_CSV,
    "no header": "".join(LINES[1:]),
    "index": FRAME.to_csv(),
    "index write_tsv twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "numbered header": FRAME.set_axis([0, 1, 2, "label"], axis=1).to_csv(index=False),
    "all numbered, with index": FRAME.set_axis(range(4), axis=1).to_csv(),
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "semicolons, no header": FRAME.to_csv(index=False, header=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "pipes": CANONICAL_CSV.replace(",", "|"),
    "spaces": CANONICAL_CSV.replace(",", " "),
    "aligned": FRAME.to_string(index=False),
    "spaces after commas": CANONICAL_CSV.replace(",", ", "),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "CRLF": CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "BOM": "\ufeff" + CANONICAL_CSV,
    "BOM, no header": "\ufeff" + "".join(LINES[1:]),
    "no final break": CANONICAL_CSV.rstrip(),
    "titles": "Survey 2024\nExported on 3 May, by lab 7\n\n" + CANONICAL_CSV,
    "padded titles": "Survey,,,\n,,,\n" + CANONICAL_CSV,
    "title, no header": "Survey\n" + "".join(LINES[1:]),
    "Excel's sep line": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "empty rows": "\n" + "".join(LINES[:4]) + "\n,,,\n  \n" + "".join(LINES[4:]) + ",,,\n\n",
    "trailing delimiter": CANONICAL_CSV.replace("\n", ",\n"),
    "trailing delimiter below the header": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_dialects_give_the_same_store(tmp_path, name):
    assert_store_contains(convert_text(tmp_path, EQUIVALENT_FILES[name], label_column=-1), POINTS, LABELS)


@pytest.mark.parametrize(
    "options", [{}, {"header": "a b c"}, {"header": "Run 7\na,b,c", "delimiter": ","}, {"fmt": "%9.4f"}]
)
def test_numpy_savetxt_output_is_read(tmp_path, options):
    np.savetxt(tmp_path / "points.txt", POINTS, **options)
    assert_store_contains(convert_to_store(tmp_path / "points.txt", tmp_path), POINTS)


@pytest.mark.parametrize("index", [False, True])
def test_numeric_pandas_header_is_not_read_as_a_row(tmp_path, index):
    assert_store_contains(convert_text(tmp_path, pd.DataFrame(POINTS).to_csv(index=index)), POINTS)


def test_skipped_lines_are_counted(tmp_path):
    info = convert_text(tmp_path, "Survey\n" + EQUIVALENT_FILES["empty rows"], label_column="label").info()
    assert (info["title_lines"], info["empty_rows"]) == (1, 2)
    assert convert_text(tmp_path, "0.5\r\n\r\n1.5\r\n").info()["empty_rows"] == 1


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named_and_then_read(tmp_path, encoding):
    with pytest.raises(InputError, match="--encoding"):
        convert_text(tmp_path, CANONICAL_CSV.encode(encoding), label_column="label")
    assert_store_contains(
        convert_text(tmp_path, CANONICAL_CSV.encode(encoding), label_column="label", encoding=encoding), POINTS, LABELS
    )


def test_non_utf8_label_after_many_rows_names_its_line(tmp_path):
    with pytest.raises(InputError, match="line 2,001 is not UTF-8"):
        convert_text(tmp_path, ("0.5,tea\n" * 2000 + "0.5,café\n").encode("cp1252"), label_column=1)


def test_integers_stay_separate_among_quoted_decimal_commas(tmp_path):
    (tmp_path / "a.csv").write_text('a,b,c\n"1,5",3,4\n2,5,"6,5"\n"0,25","7,5",8\n')
    assert_store_contains(
        convert_to_store(tmp_path / "a.csv", tmp_path), np.array([[1.5, 3, 4], [2, 5, 6.5], [0.25, 7.5, 8]])
    )


@pytest.mark.parametrize(
    ("content", "message", "remedy", "expected"),
    [
        ("0,1,2\n7,5,9\n4,8,3\n", "--no-header", {"header": False}, [[0, 1, 2], [7, 5, 9], [4, 8, 3]]),
        ("0,1,2\n7,5,9\n4,8,3\n", "--header", {"header": True}, [[7, 5, 9], [4, 8, 3]]),
        ("2019,2020\n0.5,1.5\n2.5,3.5\n", "--header", {"header": True}, [[0.5, 1.5], [2.5, 3.5]]),
        ("0.5,oops\n0.5,1.5\n2.5,3.5\n", "--header", {"skip_rows": 1}, [[0.5, 1.5], [2.5, 3.5]]),
        ("a;b\n1,234;5,678\n", "--decimal ,", {"decimal": ","}, [[1.234, 5.678]]),
        ("a;b\n1.234;5.678\n", "--decimal .", {"decimal": "."}, [[1.234, 5.678]]),
        ("a,b\nkg,cm\n0.5,1.5\n2.5,3.5\n", "--skip-rows", {"skip_rows": 2}, [[0.5, 1.5], [2.5, 3.5]]),
        ("a,b\n$3,1.5\n$4,3.5\n", r"'a' holds text such as '\$3'", {"drop_columns": "a"}, [[1.5], [3.5]]),
        ("k,a\nx,0.5\ny,2.5\nTotal,3\n\n", "--max-rows 2", {"max_rows": 2}, [[0.5], [2.5]]),
        ("k,a\nx,0.5\ny,2.5\nTotal,3\n", "max_rows=3", {"max_rows": 3}, [[0.5], [2.5], [3]]),
        ("w,0.5\nx,0.5,1.5\ny,2.5,3.5\n", "line 1 has 2 fields", {"skip_rows": 1}, [[0.5, 1.5], [2.5, 3.5]]),
        ("0.5\n0.5,1.5\n2.5,3.5\n", "line 1 has 1 fields", {"skip_rows": 1}, [[0.5, 1.5], [2.5, 3.5]]),
        ("a,b\n0.5,1.5\n2.5,3.5\nTotal,5\n", "line 4 has 'Total'", {"max_rows": 2}, [[0.5, 1.5], [2.5, 3.5]]),
    ],
)
def test_ambiguous_file_is_refused_and_its_remedy_works(tmp_path, content, message, remedy, expected):
    with pytest.raises(InputError, match=message):
        convert_text(tmp_path, content)
    assert_store_contains(convert_text(tmp_path, content, **remedy), np.array(expected, float))


@pytest.mark.parametrize("content", ["", "\n\n", "a,b\n", "a,b\nc,d\n"])
def test_file_without_numeric_rows_is_refused(tmp_path, content):
    with pytest.raises(InputError, match=r"table\.csv"):
        convert_text(tmp_path, content)


def test_missing_values_are_rows_that_are_not_finite(tmp_path):
    content = "a,b,c\nNA,0.5,true\n,1.5,FALSE\n?,-inf,true\n0.5,2.5,false\n"
    with pytest.raises(InputError, match="row 0 holds NaN"):
        convert_text(tmp_path, content, columns="all")
    expected = np.array([[np.nan, 0.5, 1], [np.nan, 1.5, 0], [np.nan, -np.inf, 1], [0.5, 2.5, 0]])
    assert_store_contains(convert_text(tmp_path, content, columns="all", on_nonfinite="skip"), expected)


@pytest.mark.parametrize(
    ("cells", "labels", "ids"),
    [
        (["7", "-1", "12"], [7, -1, 12], [7, -1, 12]),
        (["007", "7", "0x1"], ["007", "7", "0x1"], ["007", "7", "0x1"]),
        (["1.0", "2.0", "1.0"], [1, 2, 1], [1, 2, 1]),
        (["1.10", "1.1", "2"], [1.1, 1.1, 2], ["1.10", "1.1", "2"]),
        (["1.000000000000000000e+00", "0.000000000000000000e+00"], [1, 0], [1, 0]),
        ([str(2**53 + 1), str(2**53), str(2**64 - 1)], *[[2**53 + 1, 2**53, 2**64 - 1]] * 2),
        ([str(2**70 + 1), str(2**70)], *[[str(2**70 + 1), str(2**70)]] * 2),
        (["3", "", "?", "NaN"], [3, None, None, None], ["3", "", "?", "NaN"]),
        (['"None"', "", "=1+1"], ["None", None, "=1+1"], ["None", "", "=1+1"]),
        (["NA", "null", "cat"], [None, None, "cat"], ["NA", "null", "cat"]),
    ],
)
def test_label_and_id_types_are_inferred_without_loss(tmp_path, cells, labels, ids):
    content = "id,label,x\n" + "".join(f"{cell},{cell},0.5\n" for cell in cells)
    store = convert_text(tmp_path, content, id_column="id", label_column="label")
    assert_store_contains(store, np.full((len(cells), 1), 0.5), labels, ids)


@pytest.mark.parametrize("size", [1, 4, 11])
@pytest.mark.parametrize("headers", ["each", "first", "none"])
def test_csv_shards_are_read_with_any_header_placement(tmp_path, headers, size):
    directory = tmp_path / "shards"
    directory.mkdir()
    for index, start in enumerate(range(0, 12 + size, size)):  # the last is empty
        shard = FRAME[start : start + size]
        shard = shard[["label", "c", "a", "b"]] if headers == "each" and index % 2 else shard
        shard.to_csv(
            directory / f"part-{index}.csv", index=False, header=headers == "each" or (headers, index) == ("first", 0)
        )
    assert_store_contains(convert_to_store(directory, tmp_path, label_column=3), POINTS, LABELS)


def test_shards_with_other_columns_are_refused(tmp_path):
    FRAME.to_csv(tmp_path / "1.csv", index=False)
    FRAME.rename(columns={"b": "z"}).to_csv(tmp_path / "2.csv", index=False)
    with pytest.raises(InputError, match="only one has b, z"):
        convert_to_store(tmp_path / "*.csv", tmp_path, label_column="label")


def test_header_with_fewer_fields_than_the_rows_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2 has 3 fields, but the table has 2 columns"):
        convert_text(tmp_path, "0.5,1.5\n" + "0.5,1.5,2.5\n" * 4, header=True)
