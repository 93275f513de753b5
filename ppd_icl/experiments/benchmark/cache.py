"""The default against the exact GP of other libraries: a fit, and then its queries."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import psutil
from numpy.typing import NDArray

from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.evaluation import scores
from ppd_icl.experiments.benchmark import peers, timing
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.kernels import GP
from ppd_icl.training import loop
from ppd_icl.training.config import configure

# The rows and the noise's sd.
TABLES = ((552, 1.25), (552, 0.1), (2000, 0.3), (6000, 0.3))
# Less kind ones, at which the float32 peers fail or have nothing to add.
HARDER = ((50, 0.1), (2000, 0.03), (552, 0.001))


def table(
    n: int, noise: float, spread: float | None = None
) -> tuple[GP, NDArray, NDArray, NDArray]:
    """n rows and 10,000 queries: on the unit square, or normal with that sd."""
    rng = np.random.default_rng(0)
    draw: Any = functools.partial(rng.normal, 0, spread) if spread else rng.random
    x, queries = draw((n, 2)), draw((10_000, 2))
    y = np.sin(6 * x[:, 0]) * np.cos(5 * x[:, 1]) + noise * rng.standard_normal(n)
    return GP(np.full(2, 0.2), 1.0, noise), x, y, queries


def estimator(gp: GP, **options: Any) -> PPDRegressor:
    given = {
        "lengthscale": gp.lengthscale,
        "amplitude": gp.amplitude,
        "noise": gp.noise,
    }
    return PPDRegressor(prior_mean=0.0, **given, **options)


def _fit_and_predict(
    n: int, noise: float, spread: float | None = None
) -> Iterator[Measurement]:
    gp, x, y, queries = problem = table(n, noise, spread)
    ours, exact = estimator(gp), estimator(gp, exact=True)
    jobs = {
        "default": lambda: ours.fit(x, y).predict(queries, return_std=True),
        "--exact": lambda: exact.fit(x, y).predict(queries, return_std=True),
        "scikit-learn": peers.scikit_learn(*problem),
    } | (peers.installed(*problem) if (n, noise) in TABLES and not spread else {})
    timed = timing.interleaved(jobs, 3 if n > 2000 else 7)
    work = f"{n:,} rows, noise {noise}" + f", normal inputs of sd {spread}" * bool(
        spread
    )
    reference = timed["scikit-learn"]
    for name, (seconds, _, answer) in timed.items():
        yield work, f"{name}: time", seconds, "s"
        yield work, f"{name}: time / scikit-learn's", seconds / reference.seconds, ""
        yield work, f"{name}: worst gap", timing.gap(answer, reference.result), "sd"
    found = ours.predict_distribution(queries)
    yield (
        work,
        f"certified, by {ours.construction_} in {ours.precision_}",
        found.certified.mean(),
        "",
    )


def _one_query() -> Iterator[Measurement]:
    gp, x, y, queries = table(2000, 0.3)
    models = {"ours": estimator(gp).fit(x, y), "theirs": peers.regressor(gp).fit(x, y)}
    jobs = {
        k: lambda m=m: m.predict(queries[:1], return_std=True)
        for k, m in models.items()
    }
    ours, theirs = timing.interleaved(jobs, 21).values()  # type: ignore[arg-type]
    yield "one query after fit, 2,000 rows", "time", ours.seconds, "s"
    yield (
        "one query after fit, 2,000 rows",
        "time / scikit-learn's",
        ours.seconds / theirs.seconds,
        "",
    )


def _first_run() -> list[Measurement]:
    gp, x, y, queries = table(2000, 0.3)
    # This runs in a process of its own, which must not find the programs on disk.
    jax.config.update("jax_enable_compilation_cache", False)
    job = {"": lambda: estimator(gp).fit(x, y).predict(queries, return_std=True)}
    extra = timing.interleaved(job, 3)[""].compile_seconds
    return [("fit and predict, 2,000 rows", "first run's extra time", extra, "s")]


def _growth() -> list[Measurement]:
    gp, x, y, queries = table(300, 0.3)
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    model, rounds, sizes = estimator(gp), [], set()
    for start, stop in [(0, 200), *((n, n + 1) for n in range(200, 300))]:
        events.clear()
        began = time.perf_counter()
        model.partial_fit(x[start:stop], y[start:stop]).predict(queries[:100], True)
        sizes.add(model.model_.solver.job.x.shape[0])
        compiled = any("compile" in event for event in events)
        rounds.append(
            (time.perf_counter() - began, compiled, psutil.Process().memory_info().rss)
        )
    seconds, compilations, memory = np.array(rounds).T
    work = "100 rounds of partial_fit and predict, from 200 rows"
    return [
        (work, "size classes", len(sizes), ""),
        (work, "rounds that compile, the fit included", compilations.sum(), ""),
        (work, "median time", float(np.median(seconds)), "s"),
        (
            work,
            "memory gained in the last 40",
            (memory[-1] - memory[-41]) / 2**20,
            "MiB",
        ),
    ]


def _untrained_accuracy() -> Iterator[Measurement]:
    config = configure(
        construction="newton_schulz", d=16, depth=10, parameterization="fixed"
    )
    found = scores.evaluate(loop.untrained(config), [960], 32).set_index("metric").value
    yield "newton_schulz, L = 10, d = 16, n = 960", "log TV", found.log_binned_tv, ""


def _tables() -> Iterator[Measurement]:
    for n, noise in TABLES + HARDER:
        yield from _fit_and_predict(n, noise)
    yield from _fit_and_predict(552, 0.1, 0.7)
    yield from _one_query()


def run() -> Iterator[Measurement]:
    for part in (_tables, _first_run, _growth, _untrained_accuracy):
        yield from timing.in_fresh_process(part)
