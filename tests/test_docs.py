"""The examples of a page run as written and in order, its links resolve, and the reference pages match the code."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import cli_reference, doc_inputs

import lakm_scale
from lakm_scale.cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
MARKDOWN_FILES = [
    *PAGES,
    *sorted((ROOT / "docs" / "benchmarks").glob("*.md")),
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "cluster_configs" / "README.md",
    *sorted((ROOT / "notebooks").glob("*.ipynb")),
]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.filterwarnings("ignore:builtin type [sS]wig")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(example, str(page), "exec"), namespace)


def extract_commands(page):
    """The arguments of each `lakm` command in the page's shell examples."""
    examples = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    lines = examples.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lakm ")]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name != "README.md"))
        for page in PAGES
        if extract_commands(page)
    ],
    ids=lambda page: page.name,
)
def test_commands_run(page, tmp_path, monkeypatch):
    """Commands that name another machine are only parsed, and experiments run one setting."""
    monkeypatch.chdir(tmp_path)
    for arguments in extract_commands(page):
        if any("://" in word or word.startswith(("/", "$", "--scheduler")) for word in arguments):
            main.commands[arguments[0]].make_context("lakm", arguments[1:])
            continue
        doc_inputs.create_inputs(arguments)
        single_setting = ["--runs=1", "--alphas=0.2", "--ks="] * (arguments[0] == "reproduce")
        result = CliRunner().invoke(main, arguments + single_setting, catch_exceptions=False)
        assert result.exit_code == 0, f"lakm {shlex.join(arguments)}: {result.stderr}(Add inputs to doc_inputs.py.)"


def test_the_command_reference_is_current():
    page = cli_reference.PAGE_PATH.read_text(encoding="utf-8")
    assert page == cli_reference.render_reference(), "Run `python tests/support/cli_reference.py`."


def test_the_api_reference_is_complete():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text()))
    model = lakm_scale.LearningAugmentedKMeans(method="mean").fit([[0], [1]], [0, 1])
    attributes = [name for name in vars(model) if name.endswith("_") and not name.startswith("_")]
    expected = {*lakm_scale.__all__, *model.get_params(), *attributes, *model.report_, *model.report_["input"]}
    assert expected - named == set()


@pytest.mark.parametrize("name", ["correct_labels", "find_representatives", "partition_rows", "sample_balanced"])
def test_the_api_reference_has_the_current_signature(name):
    parameters = inspect.signature(getattr(lakm_scale, name)).parameters.values()
    signature = inspect.Signature(
        [item.replace(annotation=item.empty) for item in parameters if item.kind is not item.VAR_KEYWORD]
    )
    assert f"`{name}{signature}`".replace("'", '"') in (ROOT / "docs" / "api.md").read_text()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def read_prose(page):
    """Return the page without its code blocks, whose comments look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", MARKDOWN_FILES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        linked_page = page.parent / target if target else page
        assert linked_page.exists(), target
        if anchor:
            assert list_anchors(linked_page).count(anchor) == 1, f"{target}#{anchor}"
