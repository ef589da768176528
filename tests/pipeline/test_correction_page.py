"""The report page and the notebook display of a label correction."""

import re
from copy import replace
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.sparse import csr_array

from lakm_scale import InputError, correct_labels
from lakm_scale.cli import main


def make_noisy_classes(n_classes, rows_per_class):
    """Return separated classes, of which every tenth row has the label of the next class."""
    rng = np.random.default_rng(0)
    true_labels = np.repeat(np.arange(n_classes), rows_per_class)
    points = 10 * rng.normal(size=(n_classes, 8))[true_labels] + rng.normal(size=(len(true_labels), 8))
    return points, (true_labels + (np.arange(len(points)) % 10 == 0)) % n_classes


def render_page(result, directory):
    result.save_report(directory / "page.html", overwrite=True)
    return (directory / "page.html").read_text(encoding="utf-8")


def read_rows(page, heading):
    """Return the text of the cells of each table row in the section with that heading."""
    section = page.split(f"<h2>{heading}</h2>")[1].split("</section>")[0]
    return [
        [unescape(re.sub("<.*?>", "", cell)).strip() for cell in re.findall(r"<t[dh]\b.*?>(.*?)</t[dh]>", row, re.S)]
        for row in re.findall(r"<tr.*?</tr>", section, re.S)
    ]


def test_page_of_two_classes_shows_the_result(tmp_path):
    points, labels = make_noisy_classes(2, 300)
    result = correct_labels(points, labels, random_state=0)
    page = render_page(result, tmp_path)
    assert read_rows(page, "Most frequent changes")[1:] == [["0", "1", "30", ""], ["1", "0", "30", ""]]
    matrix = np.array(read_rows(page, "Estimated transition matrix")[1:], float)[:, 1:]
    np.testing.assert_allclose(matrix, 100 * result.transition_matrix, atol=0.5)
    assert [row[:2] + row[3:] for row in read_rows(page, "Classes")[1:]] == [
        ["0", "300", "30", "300", "1 (30)"],
        ["1", "300", "30", "300", "0 (30)"],
    ]
    examples = np.array(read_rows(page, "Example rows")[1:], float).astype(int)
    assert len(examples) == 20
    np.testing.assert_array_equal(labels[examples[:, 0]], examples[:, 1])
    np.testing.assert_array_equal(result.labels[examples[:, 0]], examples[:, 2])
    assert "60 of 600 labels" in str(result)
    assert "60 of 600 labels" in result._repr_mimebundle_()["text/html"]


def test_page_of_many_classes_lists_all_and_limits_the_rest(tmp_path):
    result = correct_labels(*make_noisy_classes(50, 60), random_state=0)
    page = render_page(result, tmp_path)
    assert sorted(int(row[0]) for row in read_rows(page, "Classes") if row[0] != "label") == list(range(50))
    assert "<summary>20 more</summary>" in page
    header, *rows = read_rows(page, "Estimated transition matrix")
    assert len(rows) == 16
    assert header[-1] == "others"
    for row in rows:
        assert sum(float(cell or 0) for cell in row[1:]) == pytest.approx(100, abs=2)
    assert len({row[1] for row in read_rows(page, "Example rows")[1:]}) == 20
    assert render_page(replace(result, transition_matrix=csr_array(result.transition_matrix)), tmp_path) == page


def test_page_without_changes_has_the_note_and_no_estimates(tmp_path):
    rng = np.random.default_rng(0)
    result = correct_labels(rng.normal(size=(600, 8)), rng.integers(2, size=600), random_state=0)
    page = render_page(result, tmp_path)
    assert result.report["note"] in page
    assert re.findall("<h2>(.*?)</h2>", page) == ["Time per phase", "Classes"]
    assert "wrong" not in read_rows(page, "Classes")[0]


def test_command_writes_labels_and_ids_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points, labels = make_noisy_classes(2, 300)
    names = np.array(["<script>x</script>", '"><img src=x>$a$'])
    ids = [f"<u>{row}" for row in range(len(points))]
    pd.DataFrame({"key": ids, "class": names[labels], "vector": list(points)}).to_parquet("rows.parquet")
    command = "correct rows.parquet --label-column class --id-column key --out labels.csv --report page.html --seed 0"
    output = CliRunner().invoke(main, command, catch_exceptions=False).stdout
    assert re.search(r"^report +page.html$", output, re.M)
    page = Path("page.html").read_text(encoding="utf-8")
    assert {row[0] for row in read_rows(page, "Classes")[1:]} == set(names)
    assert all(row[1] == ids[int(row[0])] for row in read_rows(page, "Example rows")[1:])
    for html in (page, correct_labels(points, names[labels], random_state=0)._repr_html_()):
        assert not re.search(r"<script|<img|<u>|\$a\$", html)


@pytest.mark.parametrize(
    ("name", "message"),
    [("page.txt", "must end in .html"), ("notes.html", "not just a report page"), ("labels.zarr/a.html", "is inside")],
)
def test_bad_page_path_is_refused_before_any_output(name, message, tmp_path):
    (tmp_path / "notes.html").write_text("notes")
    with pytest.raises(InputError, match=message):
        correct_labels(
            *make_noisy_classes(2, 300), out=tmp_path / "labels.zarr", report_out=tmp_path / name, overwrite=True
        )
    assert [path.name for path in tmp_path.iterdir()] == ["notes.html"]
    assert (tmp_path / "notes.html").read_text() == "notes"


def test_page_is_replaced_only_with_overwrite(tmp_path):
    arguments = make_noisy_classes(2, 300)
    correct_labels(*arguments, report_out=tmp_path / "page.html")
    with pytest.raises(InputError, match="overwrite=True"):
        correct_labels(*arguments, report_out=tmp_path / "page.html")
    correct_labels(*make_noisy_classes(3, 300), report_out=tmp_path / "page.html", overwrite=True)
    assert "3 classes" in (tmp_path / "page.html").read_text(encoding="utf-8")
