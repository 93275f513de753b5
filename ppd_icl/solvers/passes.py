"""Forward passes whose errors are bounded: by their own residual, or by a referee's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ppd_icl import sharding
from ppd_icl.bounds import MomentErrors
from ppd_icl.constructions import certificate, conjugate_gradient, readout, rounding
from ppd_icl.distributions import Normal
from ppd_icl.kernels import GP
from ppd_icl.limits import MAX_DEPTH
from ppd_icl.solvers.solver import Problem, Solution
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Transformer


class Rows(NamedTuple):
    """What all queries share: the context with the certificate's b, and its pattern."""

    gp: GP
    target: certificate.Target
    context: Context
    pattern: Any


@jax.jit
def read_rows(
    gp: GP, context: Context, tolerance: Any, added: Any
) -> tuple[Rows, Array]:
    """Also the steps that b took."""
    pattern = shared.encode(conjugate_gradient(gp, 3), context)
    context, steps = certificate.with_dual(gp, context, MAX_DEPTH, tolerance, pattern)
    return Rows(
        gp, certificate.target_for(gp, context, tolerance, added), context, pattern
    ), steps


def prepare(problem: Problem) -> tuple[Rows, float]:
    """The rows of a problem with one GP, and the solver's `floor`."""
    gp, context = problem.single()
    rows, _ = read_rows(gp, context, problem.options.tolerance, problem.added(gp))
    return rows, _floor(rows)


def _floor(rows: Rows) -> float:
    """Rounding's share of the error, or that of a b which did not converge."""
    target, g = jax.device_get(
        (rows.target, rows.context.masked(rows.context.extra["g"]))
    )
    unsolved = np.sqrt(target.tolerance) * np.linalg.norm(g) / target.rounding.noise
    return max(rounding.floor(target.rounding, target.added), float(unsolved))


def solution(
    f: Normal, errors: MomentErrors, counts: tuple, factors: Any = None
) -> Solution:
    depth, layers = (jnp.broadcast_to(count, len(f.mean)) for count in counts)
    return Solution(f.mean, f.variance, errors, depth, layers, factors)


def self_certified(
    stops: bool, weights: Transformer, rows: Rows, queries: Array, joint: bool = False
) -> Solution:
    """For calibrated weights."""
    weights, context = readout.without_noise(rows.gp, weights), rows.context
    if stops:
        weights = certificate.self_stopping(weights, MAX_DEPTH, rows.target)
    output = shared.forward(weights, context, queries, rows.pattern)
    f, z = head.moments(output), output.state.context
    errors = certificate.certify(rows.target, f.variance, output.state, context)
    # Cov(f − aᵀy, f' − a'ᵀy) = k** − aᵀk' − rᵀa', as for the variance.
    k, a, r = (context.masked(z[name]) for name in ("kernel", "a", "r"))
    factors = (jnp.hstack([a, r]), jnp.hstack([k, a])) if joint else None
    return solution(f, errors, weights.counts_after(output.steps), factors)


def by_referee(label: Normal, counts: tuple, rows: Rows, queries: Array) -> Solution:
    """For any other answer the bound is its gap to a certified one."""
    f = Normal(label.mean, label.variance - rows.gp.noise**2)
    target = rows.target._replace(tolerance=rows.target.tolerance / 4)
    weights = conjugate_gradient(rows.gp, 3)
    referee = self_certified(True, weights, rows._replace(target=target), queries)
    gaps = MomentErrors(abs(f.mean - referee.mean), abs(f.variance - referee.variance))
    return solution(f, jax.tree.map(jnp.add, gaps, referee.errors), counts)


@functools.partial(jax.jit, static_argnames=("mesh", "stops", "joint"))
def calibrated(
    mesh: Mesh,
    stops: bool,
    weights: Transformer,
    rows: Rows,
    queries: Array,
    joint: bool = False,
) -> Solution:
    """`self_certified`, with the queries split over the mesh."""

    def answer(common: tuple[Transformer, Rows], queries: Array) -> Solution:
        return self_certified(stops, *common, queries, joint)

    return sharding.on_each_device(answer, mesh)((weights, rows), queries)


@functools.partial(jax.jit, static_argnames="mesh")
def refereed(
    mesh: Mesh, label: Normal, counts: tuple, rows: Rows, queries: Array
) -> Solution:
    """`by_referee`, with the queries split over the mesh."""

    def answer(common: tuple[tuple, Rows], own: tuple[Normal, Array]) -> Solution:
        return by_referee(own[0], *common, own[1])

    return sharding.on_each_device(answer, mesh)((counts, rows), (label, queries))


def deepen(
    at_depth: Callable[[int], Solution], depth: int, tolerance: Any, added: Any
) -> Solution:
    """Doubles the depth. Each query keeps its own first certified answer."""
    best, added = jax.device_get((at_depth(depth), added))
    while depth < MAX_DEPTH:
        with np.errstate(all="ignore"):
            error = rounding.relative(best.errors, best.variance, added)
        done = (error <= tolerance).reshape(len(error), -1).all(1)
        if done.all():
            break
        depth *= 2
        pair = best, jax.device_get(at_depth(depth))
        best = jax.tree.map(
            lambda old, new, kept=done: np.where(kept, old.T, new.T).T, *pair
        )
    return best
