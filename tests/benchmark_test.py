"""The benchmark's baselines compute what the library does. Nothing here is timed."""

import chex
import numpy as np
import pytest
from support import finish, oracle, problem, start

from ppd_icl import conjugate_gradient, forward, moments
from ppd_icl.experiments.benchmark import (
    accelerator,
    handwritten,
    peers,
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
suites.uci_tables.check = lambda folder: None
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
