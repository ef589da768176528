"""The text kernels, against Python's `float` and `csv`."""

import csv
import io
import struct
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.text import text_file
from lakm_scale.formats.text.records import pad_text
from lakm_scale.kernels.text.decimals import get_powers_of_ten, parse_number
from lakm_scale.kernels.text.delimited import find_last_record_end, split_fields

DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def parse_with_kernel(cell):
    """Return the value that the kernel parses, or None if it falls back to Python for the cell."""
    data = pad_text(cell.encode())
    end, value = parse_number(data.ctypes.data, ord("."), *(table.ctypes.data for table in get_powers_of_ten()))
    return value if value == value and end - data.ctypes.data == len(cell) else None


@pytest.mark.parametrize("style", ["%r", "%.18e", "%.3f", "%g", "%.9g", "%+.16E", "%.0f"])
def test_parse_number_matches_python_float(style):
    rng = np.random.default_rng(0)
    max_exponent = 12 if style.endswith("f") else 200
    values = rng.normal(size=5000) * 10.0 ** rng.integers(-max_exponent, max_exponent, 5000)
    cells = [style % value for value in [*values.tolist(), *rng.normal(size=2000).astype("f4").tolist(), 0.0, -0.0]]
    found = [(parse_with_kernel(cell), float(cell)) for cell in cells]
    assert all(struct.pack("d", actual) == struct.pack("d", exact) for actual, exact in found if actual is not None)
    assert sum(actual is None for actual, _ in found) < len(found) / 100


def test_parse_number_near_a_tie_is_exact_or_falls_back_to_python():
    rng = np.random.default_rng(0)
    cells = ["9007199254740993", "9007199254740995", "1e23", "4.9e-324", "1.8e308", "0." + "0" * 30 + "17", "9" * 20]
    with localcontext(prec=100):
        for value in (rng.random(3000) * 10.0 ** rng.integers(-40, 40, 3000)).tolist():
            middle = (Decimal(value) + Decimal(np.nextafter(value, np.inf))) / 2
            cells += [f"{middle:.{digits}e}" for digits in (16, 17, 18, 19)]
    assert all(parse_with_kernel(cell) in (None, float(cell)) for cell in cells)


@pytest.mark.parametrize(
    "cell", ["", ".", "-", "e5", "1e", "1e+", "1.2.3", "0x10", "1_0", "--1", "1e99999", "1 2", "nan"]
)
def test_parse_number_rejects_other_text(cell):
    assert parse_with_kernel(cell) is None


@pytest.mark.parametrize("has_quotes", [True, False])
@pytest.mark.parametrize("delimiter", b",\t ")
def test_find_last_record_end_matches_the_tokenizer(delimiter, has_quotes):
    rng = np.random.default_rng(0)
    for length in rng.integers(1, 30, 2000):
        raw = b"".join(rng.choice([b'"', b"\n", b"\r", b",", b" ", b"\t", b"a", b"0123" * 9], length)) + b"z"
        data = pad_text(raw)
        fields = np.empty((len(data), 3), np.int32)
        count = split_fields(data.ctypes.data, len(data), delimiter, has_quotes, fields)
        assert find_last_record_end(data.ctypes.data, len(data), delimiter, has_quotes) == fields[count - 1, 0], raw


words = st.text(st.sampled_from('ab,;"\n\r\té #'), max_size=6).map(lambda word: f"w{word}w")


@DETERMINISTIC
@given(
    rows=st.lists(st.tuples(words, st.floats(allow_nan=False), st.floats(width=32), words, words), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    block_bytes=st.integers(1, 200),
)
def test_csv_module_output_round_trips_across_block_boundaries(
    tmp_path_factory, rows, delimiter, ending, quoting, block_bytes
):
    lines = []
    for row in [("id", "a", "b", "note", "label"), *rows]:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n"))
    path = tmp_path_factory.getbasetemp() / "property.csv"
    path.write_bytes(ending.join(lines).encode())
    options = ReadOptions(id_column="id", label_column="label", columns="a,b", delimiter=delimiter, decimal=".")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_file, "READ_BLOCK_BYTES", block_bytes)
        (batch,) = open_readers(path, options)[0].iter_batches(1000, 2)
    np.testing.assert_array_equal(batch.points, [row[1:3] for row in rows])
    assert (batch.ids.to_pylist(), batch.labels.to_pylist()) == ([row[0] for row in rows], [row[4] for row in rows])


@DETERMINISTIC
@given(tail=st.text(st.sampled_from('0123456789.,e-" \n\rx'), max_size=40))
def test_any_text_is_read_as_python_reads_it_or_refused(tmp_path_factory, tail):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    head = "a,b\n" + "0.5,1.5\n" * 50
    path.write_bytes((head + tail).encode())
    try:
        (batch,) = open_readers(path, ReadOptions(columns="all"))[0].iter_batches(1000)
    except InputError as error:
        assert "noise.csv: line" in str(error)
        return
    rows = csv.reader(io.StringIO(head + tail, newline=""), skipinitialspace=True)
    expected = [[float(cell.strip() or "nan") for cell in row[:2]] for row in [*rows][1:] if "".join(row).strip()]
    np.testing.assert_array_equal(batch.points, expected)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,x,2.5", "has 'x' in column 'a'"),
        ('1,"1,000",2.5', "has '1,000' in column 'a'"),
        ("1,2.5", "has 2 fields, but the table has 3"),
        ("1,2.5,3.5,4.5", "has 4 fields"),
        ('1,"2.5,3.5', "has a quote that is not closed"),
        ('1,"2"5,3.5', "has a quote that is not closed"),
        ("cat,2.5,3.5", "has the label 'cat'"),
        ("label,a,b", "has the label 'label'"),
    ],
)
def test_invalid_row_names_its_line_unless_it_is_after_max_rows(tmp_path, monkeypatch, ending, line, message):
    monkeypatch.setattr(text_file, "READ_BLOCK_BYTES", 1000)
    path = tmp_path / "late.csv"
    path.write_bytes(ending.join(["label,a,b", "", *["1,0.5,1.5"] * 1500, line, "1,0.5,1.5"]).encode())
    with pytest.raises(InputError, match=f"late.csv: line 1,503 {message}"):
        convert_to_store(path, tmp_path, label_column="label")
    store = convert_to_store(path, tmp_path, label_column="label", max_rows=1500)
    assert_store_contains(store, np.tile([0.5, 1.5], (1500, 1)), [1] * 1500)


@pytest.mark.parametrize("valid_line_count", [0, 40_000])
def test_overlong_line_is_refused(tmp_path, monkeypatch, valid_line_count):
    monkeypatch.setattr(text_file, "MAX_LINE_BYTES", 2**20)
    (tmp_path / "long.csv").write_text("0.5,1.5\n" * valid_line_count + "1" * 2**23)
    with pytest.raises(InputError, match=f"line {valid_line_count + 1:,} is longer than 1 MiB"):
        convert_to_store(tmp_path / "long.csv", tmp_path)


def test_csv_with_65536_columns_is_read(tmp_path):
    points = np.random.default_rng(0).random((3, 65_536))
    np.savetxt(tmp_path / "wide.csv", points, delimiter=",")
    assert_store_contains(convert_to_store(tmp_path / "wide.csv", tmp_path), points)
