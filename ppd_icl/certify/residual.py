"""Error bounds that a calibrated transformer computes for each of its answers.

With r = k − Aa from the readout, and any b with residual g = y − Ab:

    0 ≤ τ_L − τ = rᵀA⁻¹r ≤ ‖r‖²/σ²        |μ_L − μ| ≤ |bᵀr| + ‖r‖‖g‖/σ²

b comes from one run of conjugate gradients on y, shared by all queries. It enters
the bounds only, never the answer. `rounding` adds its own share.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ppd_icl.bounds import MomentErrors
from ppd_icl.certify import rounding
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.constructions import readout
from ppd_icl.constructions.conjugate_gradient import step_layers
from ppd_icl.constructions.record import solver_steps
from ppd_icl.kernels import GP
from ppd_icl.tasks import Context
from ppd_icl.transformer import checks, forward, layer
from ppd_icl.transformer.cache import Cache
from ppd_icl.transformer.weights import Layer, State, Transformer, repeat

# Queries stop a little inside the tolerance, since the r that they stop on has
# drifted by rounding from the recomputed r that certifies them.
MARGIN = 0.9


class Dual(NamedTuple):
    """What the bounds of all queries share.

    Attributes:
      b: near A⁻¹y for each target, [k, n], and 0 on padding.
      misfit: ‖g‖, [1, k].
      steps: the most that a target's b took.
    """

    accuracy: Accuracy
    rounding: rounding.Rounding
    b: Any
    misfit: Any
    steps: Any

    def unsolved(self, r: Array) -> MomentErrors:
        """[q, k], from residuals [q, n] that are 0 on padding."""
        noise = self.rounding.noise
        excess = jnp.sum(r * r, 1, keepdims=True) / noise**2
        seen = layer.product(r, self.b.T)
        return MomentErrors(abs(seen) + jnp.sqrt(excess) * self.misfit / noise, excess)

    def errors(self, r: Array, prior: Array, variance: Array) -> MomentErrors:
        """With rounding, for these variances of f, each [q, 1 or k]."""
        rounded = self.rounding.errors(prior, variance)
        return jax.tree.map(jnp.add, self.unsolved(r), rounded)

    def floor(self) -> Array:
        """Rounding's share of the error, or that of a b which did not converge."""
        tolerance, added = self.accuracy
        unsolved = jnp.sqrt(tolerance) * self.misfit.max() / self.rounding.noise
        return jnp.maximum(self.rounding.floor(added), unsolved)


def _is_accurate(dual: Dual, state: State, context: Context) -> Array:
    z, prior, (tolerance, added) = state.context, state.query["kernel"], dual.accuracy
    r = context.masked(z["r"])
    explained = context.masked(z["a"] * (z["kernel"] + r)).sum(1, keepdims=True)
    variance = prior - explained
    error, left = (
        rounding.relative(errors, variance, added)
        for errors in (dual.errors(r, prior, variance), dual.unsolved(r))
    )
    # More steps do nothing against rounding. A NaN stops the query too.
    return ~((error > MARGIN * tolerance) & (left > tolerance / 20)).any(1)


def _is_solved(threshold: Array, state: State, context: Context) -> Array:
    return ~(context.masked(state.context["r"] ** 2).sum(1) > threshold**2)


def self_stopping(weights: Transformer, max_depth: int, dual: Dual) -> Transformer:
    """Weights that `can_stop`, made to stop each query once it is within tolerance."""
    first, solver, last = weights.blocks
    solver = dataclasses.replace(
        solver, steps=solver_steps(max_depth), until=Partial(_is_accurate, dual)
    )
    return dataclasses.replace(weights, blocks=(first, solver, last))


def solve_dual(
    gp: GP, context: Context, accuracy: Accuracy, max_steps: int, cache: Cache
) -> Dual:
    """For labels [n, k]. Each target takes a query's place in one forward pass.

    Args:
      cache: with the pattern of the GP's kernel, or empty.
    """
    context = context.cleaned(several=True)
    # A stopped query has ‖r‖/σ ≤ √(tolerance · τ), so the term in g then takes
    # at most a tenth of the tolerance.
    solver = dataclasses.replace(
        repeat(step_layers(gp, "y")),
        steps=max_steps,
        until=Partial(_is_solved, 0.1 * jnp.sqrt(accuracy.tolerance) * gp.noise),
    )
    start = repeat([Layer(residual={"r": {"y": 1}})])
    blocks = start, solver, repeat([readout.residual_layer(gp, "y")])
    weights = Transformer(blocks, {}, gp.scales, gp.kernel, ("y", "a", "r", "p", "q"))
    weights, y = checks.checked(weights, context.x.dtype), context.y.T
    rows = dataclasses.replace(context.first_target(), extra={"y": y})
    places = jnp.zeros_like(context.x, shape=(len(y), context.x.shape[1]))
    _, state, steps = forward.answer(weights, rows, cache, places)
    b, g = (context.masked(state.context[name]) for name in ("a", "r"))
    misfit = jnp.linalg.norm(g, axis=1)
    # yᵀA⁻¹y = bᵀ(y + g) + gᵀA⁻¹g.
    fit = abs(jnp.sum(b * (y + g), 1)) + (misfit / gp.noise) ** 2
    sizes = rounding.measure(gp, context, jnp.sqrt(fit))
    return Dual(accuracy, sizes, b, misfit[None], steps.max())
