"""Files with error bars, classes, counts, limits and outliers, through the commands."""

import io

import numpy as np
import pandas as pd
import pytest

import ppd_icl
from ppd_icl import InputError, PPDRegressor

X = np.linspace(0, 5, 30)
Y = np.sin(X).round(3)
GIVEN = "--data=d.csv --target=y --lengthscale=1.5 --amplitude=1 --prior_mean=0"
ARGUMENTS = {"lengthscale": 1.5, "amplitude": 1, "prior_mean": 0}


@pytest.fixture
def run(command):
    def run(line, **columns):
        pd.DataFrame({"x": X} | columns).to_csv("d.csv", index=False)
        status, out, err = command(line)
        assert status == 0 and "warning" not in err, err
        return pd.read_csv(io.StringIO(out)), err

    return run


def test_error_bars_come_from_a_column_that_is_no_feature(run, tmp_path):
    bars = np.linspace(0.1, 1, 30)
    (tmp_path / "q.csv").write_text("x,SD\n1,\n1,2\n")
    line = f"predict {GIVEN} --noise=0 --noise_column=sd --queries=q.csv --plot=p.png"
    table, err = run(line, y=Y, sd=bars)
    model = PPDRegressor(**ARGUMENTS, noise=0).fit(X[:, None], Y, noise_sd=bars)
    sd = model.predict([[1]], return_std=True)[1][0]
    np.testing.assert_allclose(table.sd, np.hypot(sd, [0, 2]))
    assert table.certified.all() and "features: x\n" in err


@pytest.mark.parametrize(
    ("no", "yes", "name"), [(0, 1, "p_y"), ("No", "Yes", "p_y=Yes"), (-1, 1, "p_y=1")]
)
def test_two_classes_may_have_any_labels(run, no, yes, name):
    line = f"predict {GIVEN} --likelihood=bernoulli --grid=3 --plot=p.png"
    table, err = run(line, y=np.where(Y > 0, yes, no))
    model = PPDRegressor(**ARGUMENTS, likelihood="bernoulli").fit(
        X[:, None], 1 * (Y > 0)
    )
    np.testing.assert_allclose(table[name], model.predict(table[["x"]].to_numpy()))
    assert table.converged.all() and "certified" not in table
    assert "the sites converged" in err and "certified" not in err


def test_counts_keep_their_exposure_in_a_saved_model(run, tmp_path):
    (tmp_path / "q.csv").write_text("x,years\n1,1\n1,10\n")
    line = f"predict {GIVEN} --likelihood=poisson --exposure_column=years --grid=3"
    columns = {"y": np.round(4 * np.exp(Y)), "years": 4}
    assert "exposure is 1" in run(f"{line} --save=m.json --plot=p.png", **columns)[1]
    table, _ = run("predict --model=m.json --queries=q.csv --exceeds=2 --plot=p.png")
    np.testing.assert_allclose(
        table["mean"], np.exp(np.sin(1)) * np.array([1, 10]), rtol=0.1
    )
    assert table["q0.95"].dtype == int


def test_discounted_rows_are_listed_by_their_line(run):
    line = f"predict {GIVEN} --likelihood=student_t --noise=0.05 --grid=3"
    assert "row 9: 50 where" in run(line, y=np.where(np.arange(30) == 7, 50, Y))[1]


def test_a_cell_with_a_limit_is_censored(run):
    cells = np.where(Y < 0.2, "<0.2", Y.astype(str))
    table, err = run(f"predict {GIVEN} --noise=0.05 --grid=3 --plot=p.png", y=cells)
    model = PPDRegressor(**ARGUMENTS, noise=0.05)
    model.fit(X[:, None], Y.clip(0.2), censored=-1 * (Y < 0.2))
    np.testing.assert_allclose(table["mean"], model.predict(table[["x"]].to_numpy()))
    assert f"censored: {np.sum(Y < 0.2)} at most" in err


def test_limits_are_read_as_people_write_them(tmp_path):
    cells = [
        "<0,2",
        "< 0,2",
        "<=0,2",
        "≤0,2",
        "＜0,2",
        ">1.000,5",
        "≥ 5",
        ">=-1",
        "0,7",
        "",
    ]
    text = "x;y\n" + "".join(f"{i * i};{cell}\n" for i, cell in enumerate(cells))
    (path := tmp_path / "d.csv").write_text(text, encoding="utf-8")
    with pytest.warns(ppd_icl.PPDWarning, match="1 of 10 rows"):
        _, y, keywords = ppd_icl.read_observations(path, "y")
        with pytest.raises(InputError, match="row 2: the target is censored"):
            ppd_icl.read_training(path, "y")
    assert list(y) == [0.2] * 5 + [1000.5, 5, -1, 0.7] and list(y.index[:2]) == [2, 3]
    assert list(keywords["censored"]) == [-1] * 5 + [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("cells", "flags", "cause"),
    [
        ("1 2 <LOD", "", "row 4, column 'y': '<LOD' is not a finite number"),
        ("a b c", "--likelihood=bernoulli", "must have two labels, and has 3"),
        ("1 2 2.5", "--likelihood=poisson", "such as 2.5 in row 4"),
        ("1 2 <3", "--likelihood=poisson", "censored labels need normal noise"),
        ("1 2 <3", "--exact", "exact needs normal noise and no censored label"),
        ("1 2 3", "--noise_column=y", "a column is used twice"),
        ("1 2 3", "--noise_column=sd", "no column 'sd'"),
    ],
)
def test_labels_that_the_likelihood_cannot_take_are_refused(
    refused, tmp_path, cells, flags, cause
):
    rows = "".join(f"{i / 3},{cell}\n" for i, cell in enumerate(cells.split()))
    (tmp_path / "d.csv").write_text(f"x,y\n{rows}")
    assert cause in refused(f"predict {GIVEN} --grid=3 {flags}")


def test_neighbours_say_converged_and_how_far_twice_as_many_move(run):
    table, err = run(f"predict {GIVEN} --noise=0.1 --neighbors=8 --grid=3", y=Y)
    assert table.converged.all() and "certified" not in table
    assert "8 nearest rows" in err and "with twice the neighbours" in err


@pytest.mark.slow
def test_two_classes_are_validated_and_drawn_in_three_features(run, tmp_path):
    columns = {"y": np.where(Y > 0, "yes", "no"), "a": np.cos(X) / 9, "b": X**2 / 99}
    flags = f"{GIVEN} --likelihood=bernoulli"
    table, _ = run(f"validate {flags} --plot=v.png", **columns)
    assert table.brier[0] < table.brier[1] / 2
    run(f"predict {flags} --grid=2 --plot=p.png", **columns)
    assert (tmp_path / "v.png").exists() and (tmp_path / "p.png").exists()
