"""The benchmark's baselines compute what the library does. Nothing here is timed."""

import chex
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import finish, oracle, problem, start

from ppd_icl import Normal, conjugate_gradient, forward, moments
from ppd_icl.experiments.benchmark import (
    accelerator,
    handwritten,
    peers,
    published,
    suites,
    timing,
)
from ppd_icl.gp import exact


def test_the_handwritten_solver_takes_the_same_steps(x64):
    gp, context, queries = problem()
    plain = handwritten.conjugate_gradient(
        gp, exact.system(gp, context), context.x, context.y, queries, 3
    )
    chex.assert_trees_all_close(
        plain, moments(forward(conjugate_gradient(gp, 5), context, queries))
    )


@pytest.mark.parametrize("peer", ["scikit_learn", "tinygp"])
def test_peers_are_given_the_same_gp(peer):
    gp, context, queries = problem()
    truth = oracle(gp, context, queries)
    found = getattr(peers, peer)(gp, context.x, context.y, queries)()
    np.testing.assert_allclose(found, [truth.mean, truth.variance**0.5], atol=1e-4)


def test_the_accelerators_baseline_is_the_exact_gp_in_float64():
    gp, context, queries = problem()
    truth = oracle(gp, context, queries)
    found = accelerator.cholesky(gp, context.x, context.y, queries)
    np.testing.assert_allclose(found, [truth.mean, truth.variance**0.5], atol=1e-12)


def test_runs_take_turns_after_a_first_run_each():
    calls = []
    timing.interleaved(
        {k: lambda k=k: calls.append(k) for k in "ab"}, repeats=2, rest=0
    )
    assert "".join(calls) == "ababab"


def test_an_unknown_suite_is_refused(refused, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")  # The command sets its own.
    assert "unknown suite" in refused("benchmark --suite=speed")


# Each suite, up to the first child that it would start.
UNTIL_A_CHILD = """
import concurrent.futures, subprocess
from jax._src import xla_bridge
from ppd_icl.experiments.benchmark import large, suites
class Started(Exception): pass
def child(*_, **__): raise Started
concurrent.futures.ProcessPoolExecutor = subprocess.run = child
write = large._write_table
large._write_table = lambda path, n, seed: write(path, 9, seed)
suites.uci.check = suites.published.folders = lambda folder: None
for name in suites.SUITES:
    try:
        suites.run([name])
    except Started:
        print(xla_bridge.backends_are_initialized())
"""


def test_no_suite_holds_the_device_when_it_starts_a_child():
    found = finish(start("-c", UNTIL_A_CHILD)).split()
    assert found == ["False"] * len(suites.SUITES)


def test_the_uci_suite_needs_its_folder(refused):
    assert "--uci_dir" in refused("benchmark --suite=uci")
    assert "boston.csv.gz" in refused("benchmark --suite=uci --uci_dir=.")


def test_the_uci_suite_scores_a_normal_as_its_formulas_do_and_can_go_on(tmp_path):
    from ppd_icl.experiments.benchmark import rivals, uci

    y = np.random.default_rng(0).normal(size=100_000)
    found = uci.Jobs("", tmp_path).once("a", lambda: rivals._of_normal(y, 0 * y, y**0))
    truth = np.log(2 * np.pi * np.e) / 2, np.pi**-0.5, 0.9
    np.testing.assert_allclose(list(found.values()), truth, rtol=0.015)
    assert uci.Jobs("", tmp_path).once("a", dict) == found


def test_the_published_protocol_gives_a_normal_its_crps():
    y, targets = np.array([-7.0, 7]), np.random.default_rng(0).normal(size=500)
    found = published.grid_crps(lambda at: stats.norm.cdf(at + 0 * targets), y, targets)
    assert found == pytest.approx(
        float(Normal(0.0, 1.0).crps(targets).mean()), rel=0.005
    )


def test_the_published_suite_needs_whole_folders(refused, tmp_path):
    assert "--tables_dir" in refused("benchmark --suite=published")
    assert "no published.csv" in refused("benchmark --suite=published --tables_dir=.")
    (tmp_path / "published.csv").write_text("table,method,metric,value\na,b,rmse,1")
    assert "a.csv.gz" in refused("benchmark --suite=published --tables_dir=.")


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["crps_grid200", "rmse", "1-roc_auc", "log_loss"])
def test_the_published_suite_scores_each_split_beside_the_rivals(tmp_path, metric):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=60), "kind": rng.choice(["a", "b"], 60)})
    table["y"] = table.x + 9 * (table.kind == "a") + 0.1 * rng.normal(size=60)
    table["y"] = table.y if metric[0] in "cr" else np.where(table.x > 0, "yes", "no")
    table["test0"], table["test1"] = (1 * (np.arange(60) % 4 == k) for k in (0, 1))
    table.to_csv(tmp_path / "toy.csv.gz", index=False)
    lines = "table,method,metric,value", f"toy,TabICLv2,{metric},2"
    (tmp_path / "published.csv").write_text("\n".join(lines))
    found = {row[1]: row[2] for row in published.run(str(tmp_path))}
    ours = found[f"ours: {metric}"]
    assert 0 <= ours < 0.3 and found[f"published TabICLv2: {metric}"] == 2
    assert found["ours / TabICLv2: greatest"] == pytest.approx(ours / 2)
