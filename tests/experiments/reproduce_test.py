import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT

import ppd_icl
from ppd_icl import datasets
from ppd_icl.experiments import catalog, comparison, jobs
from ppd_icl.training import config as configs

STANDARD = catalog.PRESETS["standard"]


def results(name):
    return pd.read_csv(ROOT / "results" / f"{name}.csv", dtype={"figure": str})


def test_a_figure_is_made_and_a_second_run_reuses_its_models(command, monkeypatch):
    tiny = catalog.Preset("quick", "fast", 0.005, (3,), (128,), 2, 4, 100)
    monkeypatch.setitem(catalog.PRESETS, "quick", tiny)
    monkeypatch.setattr(
        catalog, "figure_4", lambda p, full=catalog.figure_4: full(p)[1:3]
    )
    monkeypatch.setattr(jobs, "MAX_WORKERS", 1)
    status, _, err = command("reproduce --figure=4,15 --output=o")
    assert status == 0 and "Figure 15 is skipped" in err and "gstat" in err
    first = pd.read_csv("o/reproduction.csv")
    assert list(first) == [*datasets.published(), "stderr"] and len(first) == 2
    assert (
        Path("o/figure_4.png").exists() and pd.read_csv("o/runs.csv").steps.item() == 10
    )
    assert ppd_icl.load_model("o/weights/rbf-d8-L3-n128.json").architecture.depth == 3

    monkeypatch.setattr(jobs.loop, "train", None)
    for scores in Path("o/cache").glob("*.csv"):
        scores.unlink()
    assert command("reproduce --figure=4 --output=o")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("o/reproduction.csv"), first)


def test_the_cache_tells_settings_apart(tmp_path):
    sweep = catalog.figure_4(STANDARD)[0]
    other = dataclasses.replace(sweep, config=dataclasses.replace(sweep.config, seed=1))
    assert jobs._scores_path(sweep, tmp_path) != jobs._scores_path(other, tmp_path)


def test_the_paper_preset_trains_one_model_for_each_number_of_bins():
    assert [
        len(catalog.figure_2(catalog.PRESETS[p])) for p in ("standard", "paper")
    ] == [20, 100]


@pytest.mark.parametrize(
    "flags", ["--figure=16", "--preset=slow", "--figure=15 --walker_dir=."]
)
def test_bad_flags_are_refused_before_any_work(refused, flags):
    refused(f"reproduce --output=o {flags}")
    assert not Path("o").exists()


def test_the_committed_results_cover_every_published_value_and_meet_the_targets():
    table = results("reproduction")
    assert comparison.beside_published(table).published.count() == len(
        datasets.published()
    )
    board = comparison.scoreboard(table).set_index("figure")
    assert (board["median"] <= 0).all() and board.loc["all", "share_within_0.1"] >= 0.8


def test_the_committed_shallow_models_beat_the_published_ones_and_are_calibrated():
    table = results("shallow").query("model == 'calibrated'").drop(columns="published")
    tv = table.query("metric == 'log_binned_tv'").merge(comparison.best_published())
    assert len(tv) == 9 * len(catalog.WIDE_N) and (tv.value < tv.published).all()
    coverage = table.query("metric == 'coverage_90'").value
    assert len(coverage) > len(tv) and coverage.between(0.89, 0.91).all()


def test_a_shipped_calibrated_model_gives_its_committed_numbers():
    found = ppd_icl.evaluate(ppd_icl.load_model("calibrated-d8-L8"), [64], 64, 64)
    rows = results("shallow").query("model == 'calibrated' and d == depth == 8")
    both = rows.merge(found, on=["metric", "n"])
    assert len(both) == 2
    np.testing.assert_allclose(both.value_x, both.value_y, atol=1e-3)


@pytest.mark.parametrize("study", ["shallow", "discovery"])
def test_a_studys_committed_runs_have_the_settings_of_its_recipe(study):
    runs = results("runs").set_index("name")
    columns = ["construction", "n_max", "loss", "steps", "batch", "learning_rate"]
    for sweep in getattr(catalog, study)(STANDARD):
        if not sweep.config.architecture.is_fixed:
            settings = configs.flatten(sweep.config)
            assert list(runs.loc[sweep.name, columns]) == [settings[k] for k in columns]


def test_shipped_weights_give_the_committed_numbers():
    names = sorted(results("runs").name)
    assert ppd_icl.shipped_models() == [
        n for n in names if not n.startswith("discovery")
    ]
    sweep = catalog.grid(STANDARD, 8, "normal")[0]
    model = ppd_icl.load_model(sweep.name)
    assert configs.flatten_architecture(
        model.architecture
    ) == configs.flatten_architecture(sweep.config.architecture)
    found = ppd_icl.evaluate(model, [64], sweep.contexts, sweep.queries).set_index(
        "metric"
    )
    row = results("figure_9").query(
        "depth == 4 and n_max == 128 and n == 64 and metric == 'log_binned_tv'"
    )
    np.testing.assert_allclose(found.value.log_binned_tv, row.value.item(), atol=1e-3)
