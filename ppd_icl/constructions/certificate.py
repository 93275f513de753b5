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
from ppd_icl.constructions import readout, rounding
from ppd_icl.constructions.conjugate_gradient import step_layers
from ppd_icl.kernels import GP
from ppd_icl.tasks import Context
from ppd_icl.transformer import shared
from ppd_icl.transformer.attention import inner
from ppd_icl.transformer.weights import Layer, State, Transformer, repeat

# Queries stop a little inside the tolerance, since the r that they stop on has
# drifted by rounding from the recomputed r that certifies them.
MARGIN = 0.9


class Target(NamedTuple):
    """How accurate an answer must be.

    Attributes:
      tolerance: on |μ_L − μ|/sd and on (τ_L − τ)/sd².
      added: sd² is this plus the variance of f. It is σ² for a label, and 0 for f.
    """

    tolerance: Any
    added: Any
    rounding: rounding.Rounding


def _unsolved(noise: Any, r: Array, context: Context) -> MomentErrors:
    b, g = context.extra["b"][None], context.extra["g"][None]
    excess = inner(r, r, context) / noise**2
    shift = abs(inner(b, r, context)) + jnp.sqrt(excess * inner(g, g, context)) / noise
    return MomentErrors(shift[:, 0], excess[:, 0])


def certify(
    target: Target, variance: Array, state: State, context: Context
) -> MomentErrors:
    """Bounds on both errors, from f's variance and a calibrated last state."""
    unsolved = _unsolved(target.rounding.noise, state.context["r"], context)
    rounded = target.rounding.errors(state.query["kernel"][:, 0], variance)
    return jax.tree.map(jnp.add, unsolved, rounded)


def _is_accurate(target: Target, state: State, context: Context) -> Array:
    z = state.context
    variance = (state.query["kernel"] - inner(z["a"], z["kernel"] + z["r"], context))[
        :, 0
    ]
    whole = certify(target, variance, state, context)
    unsolved = _unsolved(target.rounding.noise, z["r"], context)
    error, left = (
        rounding.relative(e, variance, target.added) for e in (whole, unsolved)
    )
    # More steps do nothing against rounding. A NaN stops the query too.
    return ~((error > MARGIN * target.tolerance) & (left > target.tolerance / 20))


def _is_solved(threshold: Array, state: State, context: Context) -> Array:
    r = state.context["r"]
    return ~(inner(r, r, context)[:, 0] > threshold**2)


def self_stopping(weights: Transformer, max_depth: int, target: Target) -> Transformer:
    """Weights that `can_stop`, made to stop each query once it is within tolerance.

    The context must come from `with_dual`.
    """
    first, solver, last = weights.blocks
    solver = dataclasses.replace(
        solver,
        steps=readout.solver_steps(max_depth),
        until=Partial(_is_accurate, target),
    )
    return dataclasses.replace(weights, blocks=(first, solver, last))


def with_dual(
    gp: GP,
    context: Context,
    max_steps: int,
    tolerance: Any,
    pattern: tuple[Array, ...] | None = None,
) -> tuple[Context, Array]:
    """The context with b and g as extra channels, and the steps that b took."""
    # A stopped query has ‖r‖/σ ≤ √(tolerance · τ), so the term in g then takes
    # at most a tenth of the tolerance.
    solver = dataclasses.replace(
        repeat(step_layers(gp, "label")),
        steps=max_steps,
        until=Partial(_is_solved, 0.1 * jnp.sqrt(tolerance) * gp.noise),
    )
    start = repeat([Layer(residual={"r": {"label": 1}})])
    blocks = start, solver, repeat([readout.residual_layer(gp, "label")])
    channels = "one", "label", "a", "r", "p", "q"
    weights = Transformer(blocks, {}, gp.scales, gp.kernel, channels)
    _, state, steps = shared.forward(weights, context, context.x[:1], pattern)
    dual = {"b": state.context["a"][0], "g": state.context["r"][0]}
    return dataclasses.replace(context, extra=dual), steps[0]


def target_for(gp: GP, context: Context, tolerance: Any, added: Any) -> Target:
    """For a context from `with_dual`."""
    b, g = context.extra["b"][None], context.extra["g"][None]
    # yᵀA⁻¹y = bᵀ(y + g) + gᵀA⁻¹g.
    fit = (
        abs(inner(b, context.cleaned().y[None] + g, context))
        + inner(g, g, context) / gp.noise**2
    )
    return Target(tolerance, added, rounding.measure(gp, context, jnp.sqrt(fit[0, 0])))
