"""The notebooks' first cell, with pip and the kernel replaced by stand-ins."""

from importlib import metadata
from types import SimpleNamespace

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from support import ROOT

CELLS = [
    next(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]
CELL = min(CELLS, key=len)


@pytest.fixture
def run(monkeypatch, tmp_path):
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")

    def run(versions, upgrades):
        events, names = [], {}

        def magic(name, line):
            events.append(line.format(**names))
            versions.update(upgrades)

        kernel = SimpleNamespace(do_shutdown=lambda restart: events.append("restart"))
        shell = SimpleNamespace(run_line_magic=magic, kernel=kernel)
        names["get_ipython"] = lambda: shell
        monkeypatch.setattr(
            metadata,
            "distributions",
            lambda: [SimpleNamespace(name=k, version=v) for k, v in versions.items()],
        )
        exec(TransformerManager().transform_cell(CELL), names)
        return events

    return run


def test_every_notebook_starts_with_the_same_cell():
    assert all(cell.startswith(CELL) for cell in CELLS)


def test_an_uploaded_wheel_is_installed_and_a_replaced_numpy_restarts(run, tmp_path):
    (wheel := tmp_path / "content/ppd_icl-0.1.0-py3-none-any.whl").touch()
    events = run({"numpy": "2.1.3", "jax_cuda12_plugin": "0.7"}, {"numpy": "2.3"})
    assert events == [f'install --quiet "{wheel}" "jax[cuda12]"', "restart"]


def test_a_clone_is_installed_whatever_its_name(run, tmp_path):
    (package := tmp_path / "content/ppd_icl/ppd_icl").mkdir(parents=True)
    (package / "__init__.pyi").touch()
    events = run({"numpy": "2.3", "unloaded": "1"}, {"unloaded": "2"})
    assert events == [f'install --quiet "{package.parent}" "jax"']


def test_with_no_source_it_says_what_to_do_and_once_installed_does_nothing(run):
    with pytest.raises(SystemExit, match="Upload the wheel or clone"):
        run({}, {})
    assert run({"ppd_icl": "0.1.0"}, {}) == []
