"""How time and memory grow with the rows and with the queries."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.experiments.benchmark import cache, timing
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.launch import reports
from ppd_icl.predictor.plain.solving import TableSolver, solve_chunk
from ppd_icl.tables.queries import Grid
from ppd_icl.transformer.forward import SLOTS


def _fitted(n: int, construction: str = "conjugate_gradient") -> PPDRegressor:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(0, n**0.5 / 4, (n, 2)), columns=["a", "b"])
    y = np.sin(X.a) * np.cos(X.b) + 0.5 * rng.standard_normal(n)
    given: dict[str, Any] = {"lengthscale": 1.0, "amplitude": 0.5, "noise": 0.5}
    return PPDRegressor(construction=construction, **given).fit(X, y)


def _chunk_mib(solver: TableSolver, queries: NDArray) -> float:
    """What the compiler sets aside for one chunk's channels."""
    inputs = solver.job.mesh, False, solver.solver, queries
    compiled: Any = solve_chunk.lower(*inputs).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def _rows(n: int) -> list[Measurement]:
    small = _fitted(300)
    small.predict(small.training_table()[0])  # The runtime's own memory.
    before, table = timing.peak_mib(), _fitted(n).model_
    queries = (table.rows.x[:SLOTS] + 0.01).astype(table.solver.job.dtype)
    chunk = {"chunk": lambda: table.solver.solve(queries)}
    seconds, _, found = timing.interleaved(chunk, 1 if n > 5000 else 5)["chunk"]
    work = f"conjugate_gradient, n = {n:,}"
    products = (int(found.depth.max()) - 1) * SLOTS * n**2
    return [
        (work, "time a layer, query and n²", seconds / products * 1e12, "ps"),
        (work, "extra peak memory", timing.peak_mib() - before, "MiB"),
        (work, "one float32 n × n matrix", 4 * n**2 / 2**20, "MiB"),
        (work, "one chunk", _chunk_mib(table.solver, queries), "MiB"),
    ]


def _default(n: int) -> list[Measurement]:
    gp, x, y, queries = cache.table(n, 0.3)
    cache.estimator(gp).fit(x[:300], y[:300]).predict(
        queries
    )  # The runtime's own memory.
    before, model = timing.peak_mib(), cache.estimator(gp)
    fit, _ = timing.once(lambda: model.fit(x, y).construction_)
    predict, certified = timing.once(
        lambda: model.predict_distribution(queries).certified
    )
    work, extra = f"default, n = {n:,}", timing.peak_mib() - before
    return [
        (work, f"fit, by {model.construction_} in {model.precision_}", fit, "s"),
        (work, "10,000 queries", predict, "s"),
        (work, "certified", certified.mean(), ""),
        (work, "extra peak memory", extra, "MiB"),
        (work, "the same, in float32 n × n matrices", extra * 2**20 / (4 * n**2), ""),
    ]


def _queries(side: int) -> tuple[float, float]:
    fitted, request = _fitted(100, "auto"), reports.Request(output=os.devnull)
    X = fitted.training_table()[0]
    reports.write_predictions(fitted.model_, Grid(X, 100), request)
    seconds, _ = timing.once(
        lambda: reports.write_predictions(fitted.model_, Grid(X, side), request)
    )
    return seconds, timing.peak_mib()


def run() -> Iterator[Measurement]:
    yield from timing.in_fresh_process(_default, 20_000)
    for n in (500, 5000, 20_000):
        yield from timing.in_fresh_process(_rows, n)
    for side in (100, 316, 1000):
        seconds, memory = timing.in_fresh_process(_queries, side)
        work = f"{side**2:,} queries, to CSV"
        yield work, "time a query", seconds / side**2 * 1e6, "µs"
        yield work, "peak memory", memory, "MiB"
