"""Weights that approximate the posterior under any likelihood, once, at `fit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ppd_icl import sharding
from ppd_icl.bounds import MomentErrors
from ppd_icl.errors import DivergenceError, require
from ppd_icl.options import Options
from ppd_icl.solvers import passes
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Transformer

# Sites that have not settled by this depth are reported.
DEEPEST = 412


def built(problem: Problem) -> Transformer:
    options, [gp] = problem.options, problem.gps
    with sharding.float64_on_host():
        weights = jax.device_get(options.weights(gp, options.depth or DEEPEST))
    require(
        weights.is_cached and "unsettled" in weights.readout,
        "the construction is declared to approximate, and does not; give it cached "
        "weights, and read out `unsettled`",
    )
    return jax.tree.map(lambda weight: np.asarray(weight, problem.dtype), weights)


def solve(
    weights: Transformer,
    context: Context,
    cache: Any,
    queries: Array,
    joint: bool = False,
) -> Solution:
    output = shared.forward(weights, context, queries, cache)
    f = head.moments(output)
    unknown: Any = jnp.full_like(f.mean, jnp.inf)
    factors = (output.state.query["w"],) * 2 if joint else None
    counts = weights.counts_after(output.steps)
    found = passes.solution(f, MomentErrors(unknown, unknown), counts, factors)
    return found._replace(settled=output.readout["unsettled"] < 0.5)


@functools.partial(jax.jit, static_argnames=("mesh", "joint"))
def _answer(mesh: Mesh, joint: bool, prepared: tuple, queries: Array) -> Solution:
    def answer(prepared: tuple, queries: Array) -> Solution:
        return solve(*prepared, queries, joint)  # type: ignore[call-arg]

    return sharding.on_each_device(answer, mesh)(prepared, queries)


class Approximate(Solver):
    is_light = True

    @staticmethod
    def suits(options: Options) -> bool:
        return options.construction.approximates

    @staticmethod
    def room(rows: int, options: Options, earlier: Any) -> tuple[int, float]:
        # Small tables take longer to compile for than to pad.
        return padded_size(rows) if earlier or rows <= 128 else rows, 10

    def prepare(self, problem: Problem, earlier: Any) -> None:
        self.mesh, (_, context) = problem.mesh, problem.single()
        weights = sharding.replicate(built(problem), self.mesh)
        cache = shared.encode(weights, context)
        if not all(np.isfinite(part).all() for part in jax.tree.leaves(cache)):
            raise DivergenceError(
                "the sites left the finite numbers; use precision=float64, give a "
                "smaller amplitude or a larger noise, or check the likelihood"
            )
        self.prepared = weights, context, cache

    def answer(self, queries: Array, joint: bool) -> Solution:
        return _answer(self.mesh, joint, self.prepared, queries)
