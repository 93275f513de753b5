"""The manual's examples run, and what it points at exists."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, finish, start

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def name(path):
    return path.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=name
)
def test_python_examples(page, tmp_path):
    assert finish(start("-c", "\n".join(blocks(page, "python")), cwd=tmp_path))


# Blocks marked `console` need an install, an accelerator or hours, and are not run.
@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh")], ids=name
)
def test_shell_examples(page, tmp_path):
    shutil.copytree(ROOT / "ppd_icl/data", tmp_path / "ppd_icl/data")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    script = "\n".join(blocks(page, "sh"))
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=name)
def test_notebooks_run_and_draw(path, tmp_path):
    notebook = nbformat.read(path, 4)
    NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_map_from_equations_names_real_functions_and_tests():
    page = (ROOT / "docs/mathematics.md").read_text()
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    for test in re.findall(r"`(test_\w+)`", page):
        assert f"def {test}(" in tests
    for file, functions in re.findall(r"`([\w/]+\.py)`: ([^;|]+)", page):
        for function in re.findall(r"\w+", functions):
            assert f"def {function}(" in (ROOT / "ppd_icl" / file).read_text()
