"""The commands' default model, on a file with text, dates and missing cells."""

import io

import numpy as np
import pandas as pd
import pytest
from support import ROOT

import ppd_icl
from ppd_icl.launch import picture

DATA = "--data=shops.csv --target=sales"


@pytest.fixture(autouse=True)
def shops(command):
    rng, n = np.random.default_rng(0), 60
    table = pd.DataFrame({"size": rng.normal(size=n), "idle": rng.normal(size=n)})
    table["day"] = pd.date_range("2020-01-01", periods=n)
    table["kind"], table["note"] = (
        rng.choice(["a", "b"], n),
        [f"n{i}" for i in range(n)],
    )
    table["sales"] = 2 * table["size"] + 3 * (table.kind == "b") + rng.normal(0, 0.1, n)
    for i, name in enumerate(["size", "day", "kind", "sales"]):
        table.loc[i, name] = None
    table.to_csv("shops.csv", index=False)
    return table


@pytest.mark.slow
def test_every_row_with_a_label_is_used_and_every_query_answered(command, shops):
    asked = "predict --queries=shops.csv"
    status, out, err = command(f"{asked} {DATA} --save=m.json --plot=p.png")
    found = pd.read_csv(io.StringIO(out))
    assert status == 0 and "59 rows; features: size, idle, day, kind\n" in err
    assert "leave-one-out" in err and "certified" not in out + err
    assert "running the adaptive model" in err and "layers" not in err
    assert found.sd.notna().all() and found.sd[0] > 4 * found.sd.median()
    assert np.median(abs(found["mean"] - shops.sales).dropna()) < 0.15
    assert command(f"{asked} --model=m.json")[1] == out

    sweeps = picture._sweeps(ppd_icl.AdaptiveRegressor.load("m.json").model_)
    slope = np.polyfit(sweeps["size"]["at"], sweeps["size"]["mean"], 1)[0]
    effects = slope, np.ptp(sweeps["kind"]["mean"]), np.ptp(sweeps["idle"]["mean"])
    np.testing.assert_allclose(effects, (2, 3, 0), atol=0.25)


@pytest.mark.slow
def test_validate(command):
    status, out, _ = command(f"validate {DATA} --plot=check.png")
    scores = pd.read_csv(io.StringIO(out), index_col="model")
    assert status == 0 and list(scores.index) == ["adaptive", "constant", "linear"]
    assert scores.crps["adaptive"] < scores.crps["constant"] / 4


@pytest.mark.slow
@pytest.mark.parametrize("features", ["size", "day", "size,idle"])
@pytest.mark.parametrize("where", ["--grid=4", "--queries=shops.csv"])
def test_bands_and_maps_with_missing_cells(command, tmp_path, features, where):
    line = f"predict {DATA} --features={features} {where} --plot=p.png"
    assert command(line)[0] == 0 and (tmp_path / "p.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    "flag, named",
    [
        ("--kernel=matern12", "--kernel"),
        ("--transform=log", "--transform"),
        ("--noise_column=idle", "--noise_column"),
        ("--draws=2", "--draws"),
        ("--target=sales,idle", "several targets"),
    ],
)
def test_what_it_does_not_take_is_refused_by_name(refused, flag, named):
    assert named in refused(f"predict {DATA} --adaptive --queries=shops.csv {flag}")


@pytest.mark.parametrize("line", ["predict --grid=3", "validate"])
def test_censored_labels_are_refused(refused, tmp_path, line):
    (tmp_path / "c.csv").write_text("x,y\n" + "1,<2\n2,3\n3,4\n" * 3)
    assert "censored" in refused(f"{line} --data=c.csv --target=y --adaptive")


@pytest.mark.parametrize(
    "flags, reason",
    [
        ("--noadaptive", "--noadaptive"),
        ("--kernel=matern32", "--kernel"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("--draws=2", "--draws"),
                ("--target=sales,idle", "several targets"),
                ("--data=censored.csv", "censored labels"),
            ]
        ),
    ],
)
def test_the_plain_gp_runs_for_what_only_it_has(command, shops, flags, reason):
    shops.assign(sales=["<0", *shops.sales[1:]]).fillna({"size": -1}).to_csv(
        "censored.csv", index=False
    )
    status, out, err = command(f"predict {DATA} --grid=2 {flags}")
    assert status == 0 and f"running one plain GP, because of {reason}\n" in err
    assert "certified" in out or "converged" in out
    assert "day" not in out and "kind" not in out


def test_a_saved_adaptive_model_refuses_to_be_a_plain_one(refused):
    line = f"predict --model={ROOT}/tests/stored/adaptive-v2.json --grid=2 --noadaptive"
    assert "takes no --noadaptive" in refused(line)


@pytest.mark.slow
def test_whole_labels_get_whole_quantiles(command, shops):
    shops.assign(sales=shops.sales.round()).to_csv("shops.csv", index=False)
    _, out, err = command(f"predict {DATA} --queries=shops.csv --layers")
    assert (pd.read_csv(io.StringIO(out)).filter(like="q0").dtypes == "int64").all()
    assert "whole numbers" in err and "layers in all" in err


def test_the_plain_gps_reader_names_it_when_it_drops_rows():
    with pytest.warns(ppd_icl.PPDWarning, match="2 of 60 rows.*--adaptive keeps"):
        X, _ = ppd_icl.read_training("shops.csv", "sales")
    assert list(X) == ["size", "idle"]
