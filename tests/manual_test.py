"""The manual's examples run, and what it points at exists.

So do those of each released manual, which `stored/manual-COMMIT/` keeps page by page.
They are the promise to users' programs, so never edit one.
"""

import ast
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, finish, start

import ppd_icl
from ppd_icl import bounds

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RELEASED = sorted(ROOT.glob("tests/stored/manual-*/*.md"))
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def name(path):
    return path.name


def cells(path):
    """A notebook's code, after the cell that installs the package."""
    found = nbformat.read(path, 4).cells
    return [cell.source + "\n" for cell in found if cell.cell_type == "code"][1:]


def programs(language):
    """Each page's blocks as one program. What today's manual still has runs once."""
    pages = {"\n".join(blocks(page, language)): page for page in RELEASED + PAGES}
    skipped = {"", *("\n".join(cells(path)) for path in NOTEBOOKS)}
    return [
        pytest.param(code, id=f"{page.parent.name}/" * (page in RELEASED) + page.name)
        for code, page in pages.items()
        if code not in skipped
    ]


@pytest.mark.slow
@pytest.mark.parametrize("code", programs("python"))
def test_python_examples(code, tmp_path):
    for path in ROOT.glob("ppd_icl/data/*homes.csv"):  # The guide's shell copies them.
        shutil.copy(path, tmp_path)
    assert finish(start("-c", code, cwd=tmp_path))


# Blocks marked `console` need an install, an accelerator or hours, and are not run.
@pytest.mark.slow
@pytest.mark.parametrize("script", programs("sh"))
def test_shell_examples(script, tmp_path):
    shutil.copytree(ROOT / "ppd_icl/data", tmp_path / "ppd_icl/data")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name)
def test_notebooks_hold_their_outputs_and_stay_small(path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert pictures(notebook) >= 2 and path.stat().st_size < 600_000
    # A warning would show a path on the author's machine.
    assert all(out.get("name") != "stderr" for cell in code for out in cell.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=name)
def test_notebooks_run_and_draw(path, tmp_path):
    notebook = nbformat.read(path, 4)
    NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert pictures(notebook) == pictures(nbformat.read(path, 4))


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
            source = (ROOT / "ppd_icl" / file).read_text()
            assert re.search(rf"(def|class) {function}\b", source)


def referenced():
    """The dotted name of all that the reference shows."""
    page = (ROOT / "docs/reference.rst").read_text()
    for path, members in re.findall(r":: ([\w.]+)\n(?: +:members: (.*))?", page):
        yield from (path, *(f"{path}.{m}" for m in re.findall(r"\w+", members)))
    for member, value in vars(bounds).items():
        if getattr(value, "__module__", "") == bounds.__name__ and member[0] != "_":
            yield f"ppd_icl.bounds.{member}"


def test_the_reference_has_every_public_name():
    assert {f"ppd_icl.{name}" for name in ppd_icl.__all__} <= set(referenced())


def test_each_docstring_in_the_reference_gives_every_argument():
    for path in referenced():
        value = pkgutil.resolve_name(path)
        source = inspect.getsource(getattr(value, "fget", value))
        tree = ast.parse(textwrap.dedent(source))
        node = tree if inspect.ismodule(value) else tree.body[0]
        assert (text := ast.get_docstring(node)), path
        if isinstance(node, ast.FunctionDef):
            names = {a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)}
        else:
            names = {n.target.id for n in node.body if isinstance(n, ast.AnnAssign)}
        given = ", ".join(re.findall(r"^  ([\w, ]+):", text, re.MULTILINE)).split(", ")
        assert names - {"self", "cls"} <= set(given), path
