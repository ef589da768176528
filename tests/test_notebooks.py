"""The notebooks run without a warning, use only public names, and are committed with small, clean outputs."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import lakm_scale

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)


def check_outputs(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output for output in outputs if output.get("name") == "stderr" or output.output_type == "error"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = json.dumps([output.get("text") or {**output.data, "image/png": ""} for output in outputs])
    assert not re.search(r"(?<![\w<])/(tmp|home|root|opt|usr|var|Users)/|://", text)


@parametrize_notebooks
def test_committed_notebook_is_clean_and_uses_public_names(path):
    notebook = nbformat.read(path, 4)
    check_outputs(notebook)
    assert path.stat().st_size < 350_000
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code_cells] == list(range(1, len(code_cells) + 1))
    source = "\n".join(cell.source for cell in code_cells)
    assert not re.search(r"lakm_scale\.|\._", source)
    assert set(", ".join(re.findall("from lakm_scale import (.*)", source)).split(", ")) <= set(lakm_scale.__all__)
    for target in re.findall(
        r"\]\(([^)#]*)", "\n".join(cell.source for cell in notebook.cells if cell not in code_cells)
    ):
        assert (NOTEBOOK_DIRECTORY / target).exists()


@pytest.mark.slow
@parametrize_notebooks
def test_notebook_runs_without_warnings(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=500, startup_timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    check_outputs(notebook)
