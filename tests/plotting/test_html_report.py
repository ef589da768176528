"""`lakm fit --report` and `Plots.save`."""

import json
import os
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from support import oracles

from lakm_scale import InputError, LearningAugmentedKMeans, Plots, load_model
from lakm_scale.cli import main

MARKUP_LABELS = ["<script>alert(1)</script>", r"$\nope{$", "--><img src=x>", "\x1b[2J[red]", "猫"]


def run_cli(command_line):
    return CliRunner().invoke(main, command_line.split(), catch_exceptions=False)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.texts = []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points, predicted, _ = oracles.make_blobs(600, 6, 5, "float32")
    np.save("x.npy", points)
    np.save("y.npy", predicted)
    return points, predicted


def test_page_is_self_contained_and_escapes_labels(rows, monkeypatch):
    points, predicted = rows
    table = pd.DataFrame(points, columns=[f"<b>${j}^^$" for j in range(6)]).assign(
        kind=np.take(MARKUP_LABELS, predicted)
    )
    table.to_parquet("x.parquet")
    # a stream must not be read again
    monkeypatch.setattr("lakm_scale.plotting.plot_sample.PlotSample.from_input", None)
    result = run_cli("fit x.parquet --label-column kind --out model --report")
    assert "model/report.html" in result.stdout
    page = ParsedPage("model/report.html")
    assert page.tags.count("svg") == 5
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert page.links
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)
    for text in (*MARKUP_LABELS[:3], r"\x1b[2J[red]", "猫", "^^$"):
        assert text in page.text
    assert "\x1b" not in page.text
    assert len(load_model("model").classes_) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "n_plots"),
    [
        ("-k 5", 3),
        ("-k 1", 3),
        ("--labels y.npy -k 3", 5),
        ("--labels y.npy -k 40", 6),
        ("--labels y.npy --method mean --no-compute-labels", 4),
        ("--labels y.npy --metric cosine --alpha 0.2", 4),
        ("--labels y.npy --estimator kmedian --metric manhattan --method fast-sampling", 5),
        ("--estimator kcenter -k 5", 3),
        ("--estimator thresholded-kmeans -k 25", 4),
    ],
)
def test_report_flag_writes_page_without_changing_result(flags, n_plots):
    plain = json.loads(run_cli(f"fit x.npy {flags} --seed 0 --out plain --json").stdout)
    reported = json.loads(run_cli(f"fit x.npy {flags} --seed 0 --out model --report pages/fit.html --json").stdout)
    assert [plain[key] for key in ("cost", "passes", "clusters")] == [
        reported[key] for key in ("cost", "passes", "clusters")
    ]
    page = ParsedPage("pages/fit.html")
    assert page.tags.count("svg") == n_plots
    assert ("plots are left out" in page.text) == (n_plots < 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--report y.npy --overwrite", "must end in .html"),
        ("--report mine.html --overwrite", "was not modified"),
        ("--report model/other.html", "must be report.html"),
        ("--report x.npy/page.html", "x.npy"),
    ],
)
def test_invalid_path_is_rejected_before_fit(flags, message, monkeypatch):
    monkeypatch.setattr("lakm_scale.pipeline.fitting.fit.open_fit", None)
    Path("mine.html").write_text("<!doctype html><p>Mine")
    result = run_cli(f"fit x.npy --out model {flags}")
    assert result.exit_code != 0
    assert message in result.stderr
    assert sorted(os.listdir()) == ["mine.html", "x.npy", "y.npy"]
    assert Path("mine.html").read_text().endswith("Mine")


def test_missing_matplotlib_is_reported_before_fit(monkeypatch):
    monkeypatch.setattr("lakm_scale.plotting.plots.find_spec", lambda name: None)
    assert "pip install matplotlib" in run_cli("fit x.npy --out model --report").stderr
    assert not os.path.exists("model")
    assert run_cli("fit x.npy --out model").exit_code == 0


def test_replacing_page_requires_overwrite(rows):
    plots = Plots(LearningAugmentedKMeans(method="mean").fit(*rows))
    plots.save("page.html")
    assert "Plots(model, X, y)" in ParsedPage("page.html").text
    with pytest.raises(InputError, match="overwrite"):
        plots.save("page.html")
    plots.save("page.html", overwrite=True)


def test_overwrite_model_directory_with_page():
    fit = "fit x.npy --labels y.npy --method mean --out model --overwrite"
    assert run_cli(f"{fit} --report model/report.html").exit_code == 0
    assert run_cli(fit).exit_code == 0
    assert not os.path.exists("model/report.html")  # it showed the earlier fit
    Path("model/report.html").write_text("Mine")
    assert "was not modified" in run_cli(f"{fit} --report").stderr


@pytest.mark.slow
def test_page_is_written_at_minimum_memory_limit():
    np.save("x.npy", np.random.default_rng(0).random((100_000, 32), "float32"))
    np.save("y.npy", np.arange(100_000) % 3)
    fit = "fit x.npy --labels y.npy --method mean --overwrite --out model --memory-limit"
    min_memory_mib = next(limit for limit in range(1, 200) if run_cli(f"{fit} {limit}MiB").exit_code == 0)
    assert run_cli(f"{fit} {min_memory_mib}MiB --report").exit_code == 0
    assert ParsedPage("model/report.html").tags.count("svg") == 4


@pytest.mark.slow
def test_model_and_page_on_s3(bucket, s3_options):
    options = f"--storage-options {json.dumps(s3_options, separators=(',', ':'))}"
    assert run_cli(f"convert x.npy {bucket}/store --labels y.npy {options}").exit_code == 0
    for _ in range(2):
        result = run_cli(f"fit {bucket}/store --out {bucket}/model --report --overwrite {options}")
        assert result.exit_code == 0, result.stderr
    Plots(f"{bucket}/model", storage_options=s3_options).save(f"{bucket}/again.html", storage_options=s3_options)
    for name in ("model/report.html", "again.html"):
        page = (bucket / name).read_bytes().decode()
        assert page.count("<svg") == 5
        assert s3_options["secret"] not in page
