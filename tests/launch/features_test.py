"""Dates, categories, degrees and held-out rows, from the command line."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ppd_icl.plots import canvas

GIVEN = "--target=y --amplitude=1 --noise=0.2 --prior_mean=0 --exact"
RNG = np.random.default_rng(0)


@pytest.fixture
def figures(monkeypatch):
    drawn, save = [], canvas.save
    monkeypatch.setattr(canvas, "save", lambda f, *a: (drawn.append(f), save(f, *a)))
    return drawn


def table(result):
    assert result[0] == 0, result[2]
    return pd.read_csv(io.StringIO(result[1]))


def test_dates_go_in_and_come_out(command, figures):
    Path("t.csv").write_text("day,y\n2020-02-28,1\n2020-02-29,2\n2020-03-01,0\n")
    line = f"predict --data=t.csv --features=day --lengthscale=1 {GIVEN}"
    found = table(command(f"{line} --grid=5 --save=m.json --plot=p.svg"))
    assert found.day[1] == "2020-02-28 12:00:00"
    assert found["mean"][1] == pytest.approx(1.75218, abs=1e-5)
    assert figures[0].axes[0].lines[0].get_xdata().dtype.kind == "M"
    Path("q.csv").write_text("Day\n28.02.2020 12:00\nNA\n")
    again = table(command("predict --model=m.json --queries=q.csv"))
    assert again.day[0] == "28.02.2020 12:00" and again["mean"][0] == found["mean"][1]
    assert np.isnan(again["mean"][1])


def test_each_terms_values_are_reported_and_levels_stay_text(command):
    t = np.arange(40)
    y = np.sin(2 * np.pi * t / 7) + t % 2 + RNG.normal(size=40) / 10
    pd.DataFrame({"t": t, "kind": ["=a", "b"] * 20, "y": y}).to_csv(
        "t.csv", index=False
    )
    line = "predict --data=t.csv --target=y --categorical=kind --exact --grid=2"
    result = command(
        f"{line} --kernel=periodic+linear --period=7 --prior_mean=estimated"
    )
    assert list(table(result).kind) == ["'=a", "b"] * 2
    for words in ("periodic: amplitude=", "period=7", "linear: ", "kind: amplitude="):
        assert words in result[2]


def test_maps_cross_the_date_line_with_longitude_across(command, figures):
    lon, lat = RNG.uniform(175, 185, 9), RNG.uniform(55, 65, 9)
    data = pd.DataFrame({"Y": lat, "X": (lon + 180) % 360 - 180, "z": np.sin(lon)})
    data.to_csv("t.csv", index=False)
    line = f"predict --data=t.csv {GIVEN} --target=z --lonlat --lengthscale=200"
    found = table(command(f"{line} --grid=4 --exceeds=0.5 --plot=m.pdf"))
    assert found.X.abs().min() > 174 and Path("m.pdf").read_bytes().startswith(b"%PDF")
    maps = [ax for ax in figures[0].axes if ax.get_title()]
    assert [ax.get_title() for ax in maps[3:]] == ["sd", "P(above 0.5)"]
    assert len({layer.get_clim() for ax in maps[:3] for layer in ax.collections}) == 1
    np.testing.assert_array_equal(maps[0].collections[1].get_array(), data.z.to_numpy())
    for ax in maps:
        np.testing.assert_allclose(ax.get_xlim(), [lon.min(), lon.max()], atol=2)
        np.testing.assert_allclose(ax.get_ylim(), [lat.min(), lat.max()], atol=2)
        assert ax.get_aspect() == pytest.approx(2, abs=0.2)
    found.assign(X=found.X % 360)[["Y", "X"]].to_csv("q.csv", index=False)
    np.testing.assert_allclose(
        table(command(f"{line} --queries=q.csv"))["mean"], found["mean"]
    )


@pytest.mark.parametrize("way", ["--group=site", "--blocks=4", "--time=day"])
def test_far_rows_are_harder_than_random_ones_and_validate_says_so(
    command, figures, way
):
    site = np.repeat(np.arange(4), 6)
    data = {"x": 10 * site + RNG.random(24) / 10, "y": 3 * (-1.0) ** site, "site": site}
    days = pd.date_range("2020-01-01", periods=4)[site]
    pd.DataFrame(data | {"day": days}).to_csv("t.csv", index=False)
    line = f"validate --data=t.csv --features=x --lengthscale=1 {GIVEN} --folds=3"
    near, far = command(line), command(f"{line} {way} --plot=v.png")
    assert table(near).rmse[0] < 0.2 and table(far).rmse[0] == pytest.approx(3)
    assert "intervals hold 0% of the held-out rows, so they are too narrow" in far[2]
    assert [ax.get_ylabel() for ax in figures[0].axes[2:]] == ["residual, in sd"] * 2
