"""Large tables on whatever device there is, beside a Cholesky solve on the same one."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl.experiments.benchmark import cache, timing, train
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.support import sharding
from ppd_icl.tasks import Context
from ppd_icl.training import step as steps
from ppd_icl.training.config import configure

ROWS, ROWS_ON_A_CPU = (2000, 5000, 10_000, 20_000, 40_000), (2000, 5000)

# The Cholesky solve takes this many queries at a time, which bounds its memory.
_CHUNK = 2500


@jax.jit
def _by_cholesky(gp: GP, context: Context, chunks: Array) -> tuple[Array, Array]:
    factored = exact.factorize(gp, context)
    found = jax.lax.map(lambda q: exact.label_at(gp, context, *factored, q), chunks)
    return found.mean.ravel(), found.sd.ravel()


def cholesky(gp: GP, x: NDArray, y: NDArray, queries: NDArray) -> Any:
    """The mean and the sd in float64, from NumPy's arrays to NumPy's, as ours are."""
    chunks = queries.reshape(-1, min(_CHUNK, len(queries)), queries.shape[1])
    with sharding.working(np.float64, sharding.local(np.float64)):
        return jax.device_get(_by_cholesky(gp, Context(x, y), chunks))


def _is_cpu() -> bool:
    return sharding.accelerators()[0].platform == "cpu"


def _sizes() -> tuple[int, ...]:
    return ROWS_ON_A_CPU if _is_cpu() else ROWS


def _table(n: int) -> Iterator[Measurement]:
    gp, x, y, queries = problem = cache.table(n, 0.3)
    model, side = cache.estimator(gp), 2048 if _is_cpu() else 8192
    jobs = {
        "default": lambda: model.fit(x, y).predict(queries, return_std=True),
        "Cholesky": lambda: cholesky(*problem),
        "matmul": timing.big_matmul(side),
    }
    ours, theirs, product = timing.interleaved(jobs, 3).values()
    work, rate = (
        f"{n:,} rows on {sharding.accelerators()[0].device_kind}",
        2 * side**3 / product.seconds,
    )
    # What a triangular cache needs: ⅔n³ to read the rows, and n² for each query.
    flops = 2 / 3 * n**3 + n**2 * len(queries)
    yield work, "float32 matmul rate", rate / 1e9, "GFLOP/s"
    yield work, f"default, in {model.precision_}: time", ours.seconds, "s"
    yield work, "Cholesky in float64: time", theirs.seconds, "s"
    yield work, "time / Cholesky's", ours.seconds / theirs.seconds, ""
    yield work, "share of the matmul rate", flops / ours.seconds / rate, ""
    yield work, "first run's extra time", ours.compile_seconds, "s"
    yield work, "worst gap to Cholesky", timing.gap(ours.result, theirs.result), "sd"
    yield work, "certified", model.predict_distribution(queries).certified.mean(), ""


def _paper_step() -> Iterator[Measurement]:
    """The first of the preset's steps at its largest size."""
    config = configure("paper")
    largest = max(range(32), key=lambda step: steps.context_sizes(config, step)[1])
    advance = train.stepper(config)
    timed = timing.interleaved({"": lambda: advance(largest)})[""]
    work = f"a step of the paper preset, n = {steps.context_sizes(config, largest)[1]}"
    yield work, "time", timed.seconds, "s"
    yield work, "first run's extra time", timed.compile_seconds, "s"


def run() -> Iterator[Measurement]:
    for n in timing.in_fresh_process(_sizes):
        yield from timing.in_fresh_process(_table, n)
    yield from timing.in_fresh_process(_paper_step)
