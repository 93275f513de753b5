"""A training step against a hand-written one, and the time to Figure 4's accuracy."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ppd_icl.evaluation import scores
from ppd_icl.experiments.benchmark import handwritten, timing
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.support import sharding
from ppd_icl.training import loop
from ppd_icl.training import step as steps
from ppd_icl.training.config import Config, configure

# The paper's Figure 4 model: binned log TV by n.
PUBLISHED = {100: -2.77, 200: -2.37}


def stepper(config: Config) -> Any:
    mesh = sharding.mesh()
    state = sharding.replicate(steps.start(config, loop.untrained(config)), mesh)
    return lambda step=0: steps.advance(state, config, step, mesh)[1]


def _one_step(n: int) -> Iterator[Measurement]:
    config = configure(n_min=n, n_max=n, step=1.0)
    tasks, depth = config.architecture.tasks, config.architecture.depth
    gp = tasks.typical_gp()
    mesh = sharding.mesh()
    sizes = np.full(config.batch, n, np.int32)
    params = handwritten.richardson_params(gp, depth)
    state = handwritten.OPTIMIZER.init(params)

    def plain() -> Any:
        batch = steps.draw_batch(tasks, 0, 0, sizes, n, config.queries, mesh)
        return handwritten.richardson_step(params, state, gp.noise, batch)[2]

    timed = timing.interleaved(
        {"ours": stepper(config), "plain": plain, "matmul": timing.big_matmul()}
    )
    ours, work = timed["ours"], f"training step, L = {depth}, n = {n}"
    # Ours passes τ through a smooth floor, and is otherwise the same function.
    np.testing.assert_allclose(ours.result[0], timed["plain"].result, rtol=0.02)
    # Attention and the pattern, each once forward and twice backward.
    flops = 6 * config.batch * (depth - 1) * n**2 * (config.queries + 2 + tasks.d + 2)
    rate = timing.MATMUL_FLOPS / timed["matmul"].seconds
    yield work, "time", ours.seconds, "s"
    ratio = ours.seconds / timed["plain"].seconds
    yield work, "time / a hand-written step's", ratio, ""
    yield work, "share of the matmul rate", flops / ours.seconds / rate, ""
    yield work, "first run's extra time", ours.compile_seconds, "s"


def _time_to_accuracy() -> Iterator[Measurement]:
    config, paper = configure(), configure("paper")
    cold, _ = timing.once(lambda: loop.train(config))
    step = stepper(paper)
    sizes = {steps.context_sizes(paper, i)[1]: i for i in range(32)}
    timed = timing.interleaved(
        {"fast": lambda: loop.train(config)}
        | {str(k): functools.partial(step, i) for k, i in sizes.items()},
        3,
    )
    typical = np.mean(
        [timed[str(steps.context_sizes(paper, i)[1])].seconds for i in range(1000)]
    )
    work, slow = "the default `train`", float(typical * paper.steps)
    yield work, "time", timed["fast"].seconds, "s"
    yield work, "time, compilation included", cold, "s"
    yield work, "the paper preset, scaled up from single steps", slow, "s"
    yield work, "the paper preset's time / ours", slow / timed["fast"].seconds, ""
    yield work, "the same, compilation included", slow / cold, ""
    table = scores.evaluate(timed["fast"].result.model, list(PUBLISHED))
    for row in table[table.metric == "log_binned_tv"].to_dict("records"):
        n = row["n"]
        yield work, f"log TV at n = {n} (published {PUBLISHED[n]})", row["value"], ""


def run() -> Iterator[Measurement]:
    yield from _time_to_accuracy()
    for n in (128, 512):
        yield from _one_step(n)
