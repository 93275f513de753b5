"""Sacramento's 10,000 queries, against the peers, a plain solver and the limit."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppd_icl import constructions, datasets
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.experiments import demo
from ppd_icl.experiments.benchmark import cache, handwritten, peers, timing
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.gp import exact
from ppd_icl.predictor import runner
from ppd_icl.support import sharding
from ppd_icl.tasks import Context
from ppd_icl.transformer.posterior import condition

_DEPTH = 14


def _gap(answer: Any, truth: Any) -> float:
    """The worst error of (mean, sd), in sd; more than 1% is a disagreement."""
    gap = timing.gap(answer, truth)
    if not gap <= 0.01:
        raise AssertionError(f"the answers differ by {gap:.2%} of an sd")
    return gap


def _against_peers(fitted: PPDRegressor, grid: pd.DataFrame) -> Iterator[Measurement]:
    table, units = fitted.model_, fitted.model_.units
    problem = (
        table.gps[0],
        table.rows.x,
        table.rows.y,
        units.features(grid.to_numpy()),
    )

    def ours(estimator: PPDRegressor) -> tuple[Any, Any]:
        mean, sd = estimator.predict(grid, return_std=True)
        return units.labels(mean), sd / units.y_scale

    iterative, closed_form = (
        PPDRegressor(**options).fit(*fitted.training_table())
        for options in ({"construction": "conjugate_gradient"}, {"exact": True})
    )
    jobs = {
        "default": functools.partial(ours, fitted),
        "conjugate_gradient": functools.partial(ours, iterative),
        "--exact": functools.partial(ours, closed_form),
    } | peers.installed(*problem)
    timed = timing.interleaved(jobs | {"matmul": timing.big_matmul()})
    rate = timing.MATMUL_FLOPS / timed.pop("matmul").seconds
    reference = timed["scikit-learn"]
    yield "float32 matmul", "rate", rate / 1e9, "GFLOP/s"
    for name, (seconds, compile_seconds, answer) in timed.items():
        yield name, "time", seconds, "s"
        yield name, "time / scikit-learn's", seconds / reference.seconds, ""
        yield name, "first run's extra time", compile_seconds, "s"
        yield name, "worst gap to scikit-learn", _gap(answer, reference.result), "sd"
    yield "default", "certified", fitted.predict_distribution(grid).certified.mean(), ""
    found, name = iterative.predict_distribution(grid), "conjugate_gradient"
    # Of the matmuls that the answers needed; padding and idle slots do not count.
    flops = 2 * len(table.rows.y) ** 2 * float(np.sum(found.depth - 1))
    yield name, "certified", found.certified.mean(), ""
    yield name, "mean depth", found.depth.mean(), "layers"
    yield name, "share of the matmul rate", flops / timed[name].seconds / rate, ""


def _against_handwritten(
    fitted: PPDRegressor, grid: pd.DataFrame
) -> Iterator[Measurement]:
    table = fitted.model_
    gp, context = jax.device_put((table.gps[0], Context(table.rows.x, table.rows.y)))
    weights = constructions.conjugate_gradient(gp, _DEPTH)
    posterior, system = condition(weights, context), exact.system(gp, context)
    solvers: dict[str, Any] = {
        "shared": posterior,
        "plain": lambda q: handwritten.conjugate_gradient(
            gp, system, context.x, context.y, q, _DEPTH - 2
        ),
    }
    queries = table.units.features(grid.to_numpy()).astype(np.float32)
    inputs = (queries,), len(context.y), sharding.mesh(jax.local_devices())
    timed = timing.interleaved(
        {k: functools.partial(runner.run, f, *inputs) for k, f in solvers.items()}
    )
    work = f"fast evaluator, L = {_DEPTH}"
    ours, plain = timed.values()
    yield work, "time / a hand-written solver's", ours.seconds / plain.seconds, ""
    gap = _gap(*((t.result.mean, t.result.sd) for t in (ours, plain)))
    yield work, "worst gap to it", gap, "sd"


def _whole_command() -> Iterator[Measurement]:
    data, target = str(datasets.DATA / "sacramento.csv"), "price_per_sqft"
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = f"{folder}/ours.csv", f"{folder}/theirs.csv"
        flags = f"--data={data}", f"--target={target}", "--grid=100", f"--output={ours}"
        script = str(Path(__file__).with_name("sklearn_script.py"))
        commands = {
            "ours": [
                sys.executable,
                "-m",
                "ppd_icl.launch.predict",
                "--noadaptive",
                *flags,
            ],
            "theirs": [sys.executable, "-P", script, data, target, theirs],
        }
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        run = functools.partial(
            subprocess.run, check=True, capture_output=True, env=env
        )
        timed = timing.interleaved(
            {k: functools.partial(run, c) for k, c in commands.items()}
        )
        gap = _gap(
            *(pd.read_csv(path)[["mean", "sd"]].to_numpy().T for path in (ours, theirs))
        )
    work = "whole command, fit included"
    yield work, "time", timed["ours"].seconds, "s"
    ratio = timed["ours"].seconds / timed["theirs"].seconds
    yield work, "time / a scikit-learn script's", ratio, ""
    yield work, "first run's extra time", timed["ours"].compile_seconds, "s"
    first = ratio + timed["ours"].compile_seconds / timed["theirs"].seconds
    yield work, "first run's time / the script's", first, ""
    yield work, "worst gap to it", gap, "sd"


def _sacramento() -> Iterator[Measurement]:
    fitted = PPDRegressor().fit(*datasets.sacramento())
    grid = demo.sacramento_grid().table()
    yield from _against_peers(fitted, grid)
    yield from _against_handwritten(fitted, grid)


def run() -> Iterator[Measurement]:
    yield from timing.in_fresh_process(_sacramento)
    yield from _whole_command()
    yield from cache.run()
