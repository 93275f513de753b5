import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ppd_icl.launch.main import COMMANDS
from scipy import stats
from support import ROOT, finish, start

from ppd_icl import PPDRegressor
from ppd_icl.launch import reports
from ppd_icl.predictor import model as table_model
from ppd_icl.predictor.plain.solving import TableSolver
from ppd_icl.tables.queries import Grid

GIVEN = "--lengthscale=1 --amplitude=1 --noise=0.2 --prior_mean=0"
BASE = f"predict --data=d.csv --target=y --features=x {GIVEN}"


@pytest.fixture(autouse=True)
def files(command):
    Path("d.csv").write_text("x,$b^$,c,y\n0,1.5,2.5,1\n1,0.5,3.5,2\n2,2.5,0.5,0\n")
    Path("q.csv").write_text("note,X,mean\n=1+1,0.5,-2\n@a,,7\n")


def table(text):
    return pd.read_csv(io.StringIO(text))


def test_output_round_trips_keeps_rows_in_place_and_defuses_formulas(command):
    status, out, err = command(
        f"{BASE} --queries=q.csv --tolerance=1e-6 --quantiles=0.1 --exceeds=2 --layers"
    )
    found = table(out)
    assert status == 0 and "1 query rows" in err and "kernel-attention layers" in err
    assert list(found) == [
        "note",
        "x",
        "query_mean",
        "mean",
        "sd",
        "q0.1",
        "p_exceeds_2",
        "certified",
    ]
    assert list(found.note) == ["'=1+1", "'@a"] and list(found.query_mean) == [-2, 7]
    truth = stats.norm(1.752180, 0.085377**0.5)
    np.testing.assert_allclose(
        list(found.iloc[0, 3:7]),
        [truth.mean(), truth.std(), truth.ppf(0.1), truth.sf(2)],
        atol=1e-5,
    )
    assert found.certified[0] and found.iloc[1, 3:].isna().all()
    estimator = PPDRegressor(
        lengthscale=1, amplitude=1, noise=0.2, prior_mean=0, tolerance=1e-6
    )
    assert (
        float(out.splitlines()[1].split(",")[3])
        == estimator.fit([[0], [1], [2]], [1, 2, 0]).predict([[0.5], [0]])[0]
    )


def test_bin_probabilities_give_the_mean(command):
    assert command(f"{BASE} --grid=3 --bins=128 --probabilities=p.csv --output=o.csv")[
        :2
    ] == (0, "")
    p = pd.read_csv("p.csv", index_col="x")
    middles = [np.mean(np.array(name[1:-1].split(","), float)) for name in p]
    np.testing.assert_allclose(p.sum(axis=1), 1)
    np.testing.assert_allclose(p @ middles, pd.read_csv("o.csv")["mean"])


def test_a_saved_model_answers_without_its_data(command):
    _, first, _ = command(f"{BASE} --grid=3 --save=m.json")
    os.remove("d.csv")
    assert command("predict --model=m.json --grid=3")[1] == first
    assert "certified" not in command("predict --model=m.json --grid=3 --exact")[1]


@pytest.mark.slow
@pytest.mark.parametrize("features", ["$b^$", "x,$b^$", "x,$b^$,c"])
def test_each_kind_of_plot_is_drawn_with_dollars_in_names(command, features):
    assert (
        command(
            f"predict --data=d.csv --target=y --features={features} {GIVEN} --grid=3 "
            "--plot=p.svg"
        )[0]
        == 0
    )
    assert ("observed y" if "c" in features else "$b^$") in Path("p.svg").read_text()


def test_draws_are_joint_seeded_and_keep_their_rows(command):
    Path("q.csv").write_text("x,note\n3,a\n,b\n3.2,c\n")
    line = f"{BASE} --queries=q.csv --latent --draws=4000"
    status, out, err = command(line)
    draws = table(out).filter(like="draw_")
    assert status == 0 and "solved by newton_schulz in float64" in err
    assert draws.shape == (3, 4000) and draws.loc[1].isna().all()
    assert np.std(draws.loc[0] - draws.loc[2]) == pytest.approx(0.157842, rel=0.04)
    assert command(line)[1] == out != command(f"{line} --seed=1")[1]


def test_validate(command):
    status, out, _ = command(
        f"{BASE.replace('predict', 'validate')} --folds=3 --plot=c.png"
    )
    assert status == 0 and list(table(out).model) == [
        "transformer",
        "exact",
        "constant",
        "linear",
    ]
    assert Path("c.png").stat().st_size > 1000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--queries=FILE or --grid=N"),
        ("--grid=1", "at least 2"),
        ("--grid=3 --output=./d.csv", "also an input"),
        ("--grid=3 --output=a.csv --save=a.csv", "another output"),
        ("--grid=3 --output=no/a.csv", "does not exist"),
        ("--grid=3 --plot=a.txt", ".png"),
        ("--grid=3 --quantiles=5", "0.05"),
        ("--grid=3 --probabilities=p.csv", "--bins"),
        ("--grid=5001 --draws=1", "at most 5,000 queries"),
        ("--grid=3 --draws=0", "1 to 10,000"),
        ("--grid=3 --draws=1 --seed=-1", "seed is -1"),
        ("--grid=3 --draws=1 --bins=64", "do not work with bins"),
        ("--grid=3 --noise=-1", "positive"),
        ("--grid=3 --noise=nan", "finite"),
        ("--grid=3 --lengthscale=1,2", "2 lengthscales"),
        ("--grid=3 --depth=deep", "use auto"),
        ("--grid=3 --construction=atuo", "use auto, richardson"),
        ("--grid=3 --kernel=cubic", "unknown kernel"),
        ("--grid=3 --transform=log", "positive target"),
        ("--grid=3 --lonlat", "two features"),
        ("--grid=3 --checkpoint=none", "no checkpoint"),
        ("--grid=3 --gird=4", "gird"),
        ("--grid=3 extra", "unexpected argument"),
        ("--queries=none.csv", "no file"),
        ("--grid=3 --construction=richardson --nonormalize --step=9", "diverges"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(refused, flags, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in refused(f"{BASE} {flags}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("output", ["", "--output=o.csv"])
def test_a_late_bad_cell_leaves_nothing_half_written(refused, monkeypatch, output):
    monkeypatch.setattr(table_model, "BATCH", 2)
    Path("q.csv").write_text("x\n1\n2\n3\nfour\n")
    Path("o.csv").write_text("old")
    assert "row 5, column 'x'" in refused(f"{BASE} --queries=q.csv {output}")
    assert Path("o.csv").read_text() == "old" and len(list(Path().iterdir())) == 3


@pytest.mark.slow
def test_a_million_queries_stream_in_bounded_batches(monkeypatch):
    x = pd.DataFrame({"x": np.linspace(0, 1, 100)})
    fitted = PPDRegressor(lengthscale=1, amplitude=1, noise=0.2, exact=True).fit(x, x.x)
    solved, written, answer = [], [], TableSolver.solve

    def watched(self, queries, advance):
        assert sum(solved) == sum(written)  # Nothing waits in memory.
        solved.append(len(queries))
        return answer(self, queries, advance)

    monkeypatch.setattr(TableSolver, "solve", watched)
    monkeypatch.setattr(
        reports.writing, "append", lambda rows, *_: written.append(len(rows))
    )
    reports.write_predictions(fitted.model_, Grid(x, 10**6), reports.Request("o.csv"))
    assert sum(written) == 10**6 and max(solved) == table_model.BATCH


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_flags_from_the_command_and_from_the_script(command, name):
    status, out, _ = command(f"{name} --help")
    assert status == 0 and "\n  --" in out and name in command("--help")[1]
    assert finish(start(ROOT / f"launch/{name}.py", "--help")) == out
