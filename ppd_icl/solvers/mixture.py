"""A mixture over hyperparameters: any `condition` for each setting, and their weights.

The weights are the softmax of each setting's evidence, log p(y), which
`constructions.mixture.heads` reads out.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.certify import rounding
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.gp import error_bars, exact
from ppd_icl.kernels import GP
from ppd_icl.solvers.solver import Condition, Solution, Solver, solve
from ppd_icl.tasks import Context
from ppd_icl.transformer.posterior import without_pattern

# A lighter setting cannot matter even if its mean is 10¹⁰ sd from the others'.
_NEGLIGIBLE = 1e-25


@struct.dataclass(eq=False)
class Mixed(Solver):
    """`parts` is one posterior whose arrays have a leading axis over the settings."""

    parts: Any
    evidence: Array

    @property
    def floor(self) -> Array | float:
        return self.parts.floor.max()

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        each = jax.lax.map(lambda part: solve(part, queries), self.parts)
        mean, variance, errors = jax.tree.map(
            lambda a: jnp.moveaxis(a, 0, -1), each[:3]
        )
        return Solution(mean, variance, errors, each.depth.max(0), each.layers.max(0))

    @jax.jit
    def __call__(self, queries: Array) -> Mixture:
        parts = Normal(*self.solve(queries)[:2])
        weights = jnp.broadcast_to(jax.nn.softmax(self.evidence), parts.mean.shape)
        return Mixture(weights, parts)


@jax.jit
def condition(inners: Condition, evidence: Array, context: Context) -> Mixed:
    """`inners` is one pytree for H settings, stacked as their `evidence` is, [H]."""
    # A pattern for each setting would be H matrices to hold.
    return Mixed(
        jax.lax.map(lambda inner: without_pattern(inner(context)), inners), evidence
    )


class Shares(NamedTuple):
    """Each setting's evidence and weight, and a bound on the weight's error, [H]."""

    evidence: Any
    weights: Any
    errors: Any


@jax.jit
def shares(settings: GP, context: Context, evidence: Array | None = None) -> Shares:
    """From each setting's log marginal likelihood; by default the exact one.

    Random probes give no bound on log det A, so the exact value is their referee. It
    enters the errors, and never the weights. Both are 0 where they cannot matter.
    """

    def referee(gp: GP) -> tuple[Array, Array]:
        """log p(y) up to a constant, and its rounding: ½ bᵀΔA b, and ½ tr A⁻¹ΔA."""
        rows, jacobian = error_bars.scaled(gp, context)
        factor, whitened = exact.factorize(gp, rows.first_target())
        sizes = rounding.measure(gp, rows, jnp.linalg.norm(whitened)[None])
        slack = sizes.in_matrix * (sizes.dual[0, 0] ** 2 + len(whitened) / gp.noise**2)
        return jacobian - jnp.sum(
            whitened**2 / 2 + jnp.log(jnp.diag(factor))
        ), slack / 2

    truth, slack = jax.lax.map(referee, settings)
    evidence = truth if evidence is None else evidence.astype(truth.dtype)
    weights, moves = (
        jax.nn.softmax(evidence),
        (2 * jnp.eye(len(truth)) - 1) * slack[None],
    )
    low, high = (jnp.diag(jax.nn.softmax(truth[None] + s * moves)) for s in (-1, 1))
    errors = jnp.nan_to_num(
        jnp.maximum(abs(low - weights), abs(high - weights)), nan=1.0
    )
    matters = weights + errors > _NEGLIGIBLE
    return Shares(evidence, weights * matters, errors * matters)
