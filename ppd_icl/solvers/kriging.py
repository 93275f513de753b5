"""Ordinary kriging: a flat prior on the mean, from one more target and one more layer.

The kernel's last term is a constant c², of the size of the rest, so A is as well
conditioned as before. With h = 1 − kᵀA⁻¹1, the flat prior's limit is

    μ + h β,    τ + h²c²/t,    where t = c² 1ᵀA⁻¹1  and  β = c² 1ᵀA⁻¹y / t.

Each of those is a mean that any posterior gives, from one cache: for the labels y or
for labels that are all c, at the query or at one that asks for the constant alone.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl import kernels
from ppd_icl.bounds import MomentErrors
from ppd_icl.solvers.solver import Condition, Solution, Solver, solve
from ppd_icl.tasks import Context
from ppd_icl.transformer import forward
from ppd_icl.transformer.weights import Head, Layer, Transformer, repeat

# Four means go into an answer, and t can be as low as about a half. So the inner solver
# may use this share of the tolerance.
SHARE = 1 / 8


def combination(c: Array | float) -> Transformer:
    """One token-wise layer. `flat` holds c(1 − h), `level` βt, and `whole` ct."""
    h = {"one": 1, "flat": -1 / c}
    limit = Head(
        skip={"mean": {"level": 1}, "variance": {"one": c**2, "flat": -c}},
        gate={"mean": h, "variance": h},
        sink={"whole": 1 / c},
    )
    channels = "one", "mean", "variance", "flat", "level", "whole"
    readout = {"mean": {"mean": 1.0}, "variance": {"variance": 1.0}}
    return Transformer(
        (repeat([Layer((limit,))]),), readout, 1.0, kernels.rbf, channels
    )


@struct.dataclass(eq=False)
class Kriged(Solver):
    """`inner` has one more target, the last, whose labels are all c."""

    inner: Any
    c: Array | float
    alone: Array

    @property
    def floor(self) -> Array | float:
        return self.inner.floor

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        c, asked = self.c, jnp.vstack([queries, queries[:1] * self.alone[None]])
        both = solve(self.inner, asked, joint)
        found = jax.tree.map(lambda a: a[:-1], both)

        def parts(means: Array) -> tuple[Array, ...]:
            return means[:-1, :-1], means[:-1, -1:], means[-1:, :-1], means[-1:, -1:]

        mean, flat, level, whole = parts(both.mean)
        z = {"mean": mean, "variance": found.variance[:, :-1], "flat": flat}
        f = forward.on_tokens(combination(c), z | {"level": level, "whole": whole})

        in_mean, in_flat, in_level, in_whole = parts(both.errors.mean)
        h, t, in_h = 1 - flat / c, whole / c, in_flat / c
        beta, least = level / t, jnp.maximum(t - in_whole / c, 0)
        in_beta = (in_level + abs(beta) * (t - least)) / least
        in_added = c**2 * ((abs(h) + in_h) ** 2 / least - h**2 / t)
        errors = MomentErrors(
            in_mean + abs(h) * in_beta + in_h * (abs(beta) + in_beta),
            found.errors.variance[:, :-1] + in_added,
        )
        factors = found.factors and (
            jnp.hstack([found.factors[0], -(c**2) * h / t]),
            jnp.hstack([found.factors[1], h]),
        )
        counts = found.depth, found.layers + (found.layers > 0)  # `exact` counts none.
        return Solution(f["mean"], f["variance"], errors, *counts, factors)


def condition(
    inner: Condition, c: Array | float, alone: Array, context: Context
) -> Kriged:
    """For a kernel with the term c², which a query times `alone`, [d], sees alone."""
    y = jnp.column_stack([context.y, jnp.full_like(context.x[:, 0], c)])
    return Kriged(inner(dataclasses.replace(context, y=y)), c, alone)
