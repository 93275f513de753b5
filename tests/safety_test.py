"""Under default settings nothing of the user's is lost or run, and nothing hangs."""

import csv
import io
import json
import os
import re
import shutil
import stat
import sys

import numpy as np
import pandas as pd
import pytest
from support import ROOT, finish, start

import ppd_icl
from ppd_icl import InputError, PPDClassifier, PPDRegressor
from ppd_icl.experiments.benchmark import uci
from ppd_icl.fit import maximize
from ppd_icl.launch import cli, outputs
from ppd_icl.support import files, limits

GIVEN = "--lengthscale=1 --amplitude=1 --noise=0.3"
X = np.linspace(0, 5, 30)[:, None]
Y = np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 30)


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "line",
    [
        "train --depth=2 --d=1 --steps=1 --workdir=theirs",
        "compile --output=theirs",
        "reproduce --figure=3 --output=theirs",
        "benchmark --suite=uci --uci_dir=. --workdir=theirs",
    ],
)
@pytest.mark.parametrize(
    "names",
    ["checkpoints/1000/model metrics.csv", "checkpoints/7/metadata/metadata", "notes"],
)
def test_a_folder_with_other_files_is_refused_untouched(
    line, names, refused, tmp_path, monkeypatch
):
    monkeypatch.setattr(uci, "check", lambda folder: None)
    for path in (tmp_path / "theirs" / name for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    before = content(tmp_path)
    assert "give a new or empty folder" in refused(line)
    assert content(tmp_path) == before


def test_a_folder_belongs_to_one_command_and_hidden_files_do_not_count(tmp_path):
    (tmp_path / ".gitkeep").touch()
    files.claim_folder(tmp_path, "reproduce")
    (tmp_path / "figure_1.png").touch()
    files.claim_folder(tmp_path, "reproduce")
    with pytest.raises(InputError, match="holds figure_1.png, and is not .* train"):
        files.claim_folder(tmp_path, "train")


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("regressor-v3.json", PPDRegressor.load),
        ("classifier-v2.json", PPDClassifier.load),
        ("model-v2.json", ppd_icl.load_model),
    ],
)
def test_a_file_imports_nothing_that_is_not_allowed(
    name, load, tmp_path, monkeypatch, refused
):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    stored = json.loads((ROOT / "tests/stored" / name).read_text())
    stored.get("settings", stored["params"])["kernel"] = "trap:kernel"
    (tmp_path / name).write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"allow=\['trap:kernel'\]"):
        load(tmp_path / name)
    if load == PPDRegressor.load:
        assert "--allow=trap:kernel" in refused(f"predict --model={name} --grid=2")
    with pytest.raises(SystemExit, match="imported"):
        load(tmp_path / name, allow=["trap:kernel"])


@pytest.mark.parametrize(
    ("modes", "is_used"),
    [
        ({}, True),
        ({"ppd-icl": 0o755}, True),
        ({"ppd-icl": 0o775}, False),
        ({"": 0o777}, False),
    ],
)
def test_the_compilation_cache_is_private_or_not_used(
    modes, is_used, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    for name, mode in modes.items():
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name).chmod(mode)
    before = os.umask(0o002)
    try:
        cli._use_compilation_cache()
    finally:
        os.umask(before)
    assert ("JAX_COMPILATION_CACHE_DIR" in os.environ) == is_used
    assert not is_used or stat.S_IMODE((tmp_path / "ppd-icl").stat().st_mode) == 0o700


THREADS = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np, ppd_icl
x = np.random.default_rng(0).random((2000, 2))
y = np.sin(5 * x[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 2000)

def work(_):
    model = ppd_icl.PPDRegressor(exact=True, neighbors=32, max_fit_rows=100)
    return model.fit(x, y).predict(x)

with ThreadPoolExecutor(2) as pool:
    first, second = pool.map(work, range(2))
print(abs(first - second).max(), np.std(first - y))
"""


@pytest.mark.slow
def test_fits_and_predictions_in_two_threads_both_finish():
    """Batched factorisations that ran side by side would wait for each other."""
    gap, miss = map(float, finish(start("-c", THREADS)).split())
    assert gap == 0 and miss < 0.11


FORKED = """
import multiprocessing, numpy as np, ppd_icl
x = np.linspace(0, 5, 30)[:, None]
y = np.sin(x[:, 0])
fitted = ppd_icl.PPDRegressor(lengthscale=1, amplitude=1, noise=0.3).fit(x, y)
works = [
    lambda: ppd_icl.PPDRegressor().fit(x, y),
    lambda: ppd_icl.AdaptiveRegressor().fit(x, y),
    lambda: ppd_icl.PPDClassifier().fit(x, y > 0),
    lambda: fitted.predict(x),
    lambda: ppd_icl.train(ppd_icl.configure(d=1, depth=2, steps=1)),
]

def outcome(i):
    try:
        works[i]()
    except ppd_icl.InputError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(outcome, range(len(works))).get(120), sep="\\n")
"""


def test_a_forked_child_is_told_to_spawn():
    lines = finish(start("-c", FORKED)).splitlines()
    assert len(lines) == 5 and all('get_context("spawn")' in line for line in lines)


@pytest.mark.parametrize("cell", ["x\r=2+2", 'a "b"\r\n=2+2', "x\n=2+2"])
def test_a_line_break_in_a_copied_cell_stays_inside_it(cell, command, tmp_path):
    pd.DataFrame({"x": X[:, 0], "y": Y}).to_csv("data.csv", index=False)
    with (tmp_path / "new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["x", "note"], [1, cell], [2, "plain"]])
    command(f"predict --data=data.csv --target=y --queries=new.csv --output=o {GIVEN}")
    with (tmp_path / "o").open(newline="") as file:
        assert [row[1] for row in csv.reader(file)] == ["note", cell, "plain"]
    assert (tmp_path / "o").read_bytes().count(b"\r") == cell.count("\r")


def test_too_many_cells_or_columns_are_refused_unparsed(tmp_path, monkeypatch):
    """Each table ends with a row that parsing would refuse first."""
    path = tmp_path / "wide.csv"
    for width, cause in ((400, "cells, which is the limit"), (1200, "limit of 500")):
        monkeypatch.setattr(limits, "MAX_CELLS", 20 * 400 if width == 400 else 10**6)
        rows = [range(k, k + width) for k in range(20)] + [[1]]
        lines = [[f"c{i}" for i in range(width)], *rows]
        path.write_text("\n".join(",".join(map(str, row)) for row in lines))
        with pytest.raises(InputError, match=cause):
            ppd_icl.read_training(path, "c0")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_fit_shows_a_bar_with_an_end_only_on_a_terminal(
    is_terminal, monkeypatch
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(maximize, "_PATIENCE", 1e6)
    PPDRegressor().fit(X, Y)
    assert stream.getvalue().strip() == ""
    monkeypatch.setattr(maximize, "_PATIENCE", 0)
    PPDRegressor().fit(X, Y)
    shown = stream.getvalue()
    assert re.search(r"fit: +\d+%.*/5 stages", shown) if is_terminal else shown == ""


def test_the_datasets_are_an_attribute_of_the_package():
    code = "import ppd_icl; print(len(ppd_icl.datasets.sacramento()[1]))"
    assert int(finish(start("-c", code))) == len(ppd_icl.datasets.sacramento()[1])


@pytest.mark.parametrize(
    "name",
    ["model.json", "checkpoints/*/metadata/metadata", "checkpoints/*/state/_METADATA"],
)
def test_an_output_never_replaces_a_part_of_the_run_that_is_read(
    tmp_path, refused, name
):
    run = shutil.copytree(ROOT / "tests/stored/run-v2", tmp_path / "run")
    shutil.copy(ROOT / "tests/stored/model-v2.json", run / "model.json")
    path = max(run.glob(name))
    before = path.read_bytes()
    assert "also an input" in refused(f"evaluate --checkpoint=run --output={path}")
    assert path.read_bytes() == before
    outputs.check([run / "scores.csv"], [run])  # A new file may stand beside them.
