"""Stores, reports and models as text and as HTML."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from IPython.core.formatters import DisplayFormatter

from lakm_scale import LearningAugmentedKMeans, convert
from lakm_scale.cli import main

LABELS = ["<img src=x onerror=f()>", "$a$ & [b]", "\x1b[2J\n\u202e"]
ESCAPED_LABELS = ["<img src=x onerror=f()>", "$a$ & [b]", r"\x1b[2J\n\u202e"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    column = "\x1b]0;<u>"
    rows = pd.DataFrame({"<i>x": np.arange(30) // 10 + 0.5, "y": 0.25, column: np.repeat(LABELS, 10)})
    return convert(rows, "<s>.zarr", label_column=column)


def test_html_escapes_labels(store):
    model = LearningAugmentedKMeans(method="mean").fit(store)
    for displayed_object in (store, model.report_, model):
        bundle = DisplayFormatter().format(displayed_object)[0]
        assert set(re.findall(r"<(\w+)", bundle["text/html"])) <= {"div", "table", "tr", "th", "td", "span", "p", "b"}
        assert "$a$" not in bundle["text/html"]
        text = html.unescape(re.sub("<[^>]*>", "", bundle["text/html"]))
        assert all(label in text for label in ESCAPED_LABELS)
        assert "3, of 10 to 10 rows" in bundle["text/plain"]


def test_text_escapes_control_characters(store):
    printed = CliRunner().invoke(main, ["info", "<s>.zarr"], color=True).stdout
    assert printed == f"{store}\n"
    assert "\x1b" not in printed
    assert r"\x1b]0;<u>" in printed


def test_size_table_is_truncated_to_largest_clusters():
    labels = np.append(np.arange(500), [123] * 4)
    report = LearningAugmentedKMeans(method="mean").fit(labels[:, None] * 1.0, labels).report_
    cells = re.findall(r">([^<\n]+)<", report._repr_html_())
    assert cells[cells.index("label") + 4 :][:2] == ["123", "5"]
    assert cells[-1] == "and 490 more, none larger"
    assert json.loads(json.dumps(report)) == report


def test_unfitted_model_uses_scikit_learn_repr():
    assert (
        DisplayFormatter().format(LearningAugmentedKMeans(3))[0]["text/plain"]
        == "LearningAugmentedKMeans(n_clusters=3)"
    )
