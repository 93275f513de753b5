"""Any construction, with every layer run for every query."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from ppd_icl import kernels
from ppd_icl.constructions import readout
from ppd_icl.distributions import Normal
from ppd_icl.errors import DivergenceError
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.solvers import passes
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Transformer


@jax.jit
def _moments(
    weights: Transformer, context: Context, queries: Array, encoded: Any
) -> Normal:
    return head.moments(shared.forward(weights, context, queries, encoded))


def checked_weights(options: Options, gp: GP, depth: int) -> Transformer:
    weights = options.weights(gp, depth)
    if options.construction.calibrated:
        readout.require_calibrated(gp, weights)
    return weights


def _built(options: Options, rows: passes.Rows, depth: int) -> tuple[Transformer, Any]:
    """The weights, and what their queries share."""
    gp = jax.device_get(rows.gp)  # On the device, each weight would be a program.
    weights = checked_weights(options, gp, depth)
    is_same = weights.kernel == gp.kernel and np.array_equal(weights.scales, gp.scales)
    if is_same and not weights.is_cached:
        return weights, rows.pattern
    return weights, shared.encode(weights, rows.context)


class Iterative(Solver):
    """Runs to a given depth, or until each query is certified."""

    @staticmethod
    def suits(options: Options) -> bool:
        return True

    def prepare(self, problem: Problem, earlier: Any) -> None:
        options = self.options = problem.options
        self.mesh, (self.rows, self.floor) = problem.mesh, passes.prepare(problem)
        self.built = functools.cache(functools.partial(_built, options, self.rows))
        self.depth = options.depth or (3 if options.construction.can_stop else 16)
        self.built(self.depth)
        check_step(options, self.rows)

    def answer(self, queries: Array, joint: bool) -> Solution:
        options, rows = self.options, self.rows
        stops = options.construction.can_stop and not options.depth

        def at_depth(depth: int) -> Solution:
            weights, encoded = self.built(depth)
            if options.construction.calibrated:
                return passes.calibrated(
                    self.mesh, stops, weights, rows, queries, joint
                )
            label = _moments(weights, rows.context, queries, encoded)
            counts = weights.counts_after(spans=len(weights.spans(len(rows.context.y))))
            return passes.refereed(self.mesh, label, counts, rows, queries)

        if options.depth or stops:
            return at_depth(self.depth)
        return passes.deepen(at_depth, self.depth, options.tolerance, rows.target.added)


def check_step(options: Options, rows: passes.Rows) -> None:
    """Reports a step that must diverge, however few layers show it."""
    if options.step is None:
        return
    largest, context = 1.0, rows.context  # Of D⁻¹A.
    if not options.normalize:
        v: Any = np.random.default_rng(0).random(len(context.y)).astype(context.x.dtype)
        # Power iteration stays below λ₁, so no good step is refused.
        for _ in range(50):
            v = context.masked(v) / np.linalg.norm(v)
            v = context.masked(functools.reduce(kernels.matmul, rows.pattern, v))
        largest = float(rows.gp.amplitude**2 * np.linalg.norm(v) + rows.gp.noise**2)
    if (excess := options.step * largest / options.construction.stable_step) >= 1:
        raise DivergenceError(
            f"the construction diverges: the step is {excess:.3g} times the admissible "
            "one for these data; use a smaller step, or leave it out"
        )
