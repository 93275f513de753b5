"""A member's forward passes: its mean and variance at queries, and at rows left out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ppd_icl.constructions.newton_schulz import newton_schulz
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.kernels import GP
from ppd_icl.solvers import neighbors
from ppd_icl.tasks import Context
from ppd_icl.transformer.posterior import Posterior, condition


def read(
    gps: GP, rows: Context, top: Any, depth: int, span: int | None, count: int | None
) -> Any:
    """A posterior for each draw of the hyperparameters, on a first axis as `gps` has.

    Args:
      top: the largest prior variance of a row, over the square of the amplitude.
      count: each query attends to this many nearest rows, or else to all.
    """

    def one(gp: GP) -> Any:
        weights = newton_schulz(gp, depth, rows=(count or span) * top, span=span)
        if count is None:
            return condition(weights, rows)
        return neighbors.condition(Partial(condition, weights), gp, count, rows)

    return jax.lax.map(one, gps)


def pooled(weights: Array, parts: Normal) -> Normal:
    """The moments of a mixture over the first axis."""
    mixture = Mixture(weights.T, jax.tree.map(jnp.transpose, parts))
    return Normal(mixture.mean, mixture.variance)


def at(posteriors: Any, queries: Array, near: Array | None = None) -> Normal:
    """Of a label at each query, over all draws. `near` has any query's rows."""

    def one(posterior: Any) -> Normal:
        if near is None:
            return posterior(queries)
        return Normal(*posterior.solve(queries, near=near)[:2])

    parts = jax.lax.map(one, posteriors)
    return pooled(jnp.full_like(parts.mean, 1 / len(parts.mean)), parts)


def cavities(posterior: Posterior) -> Normal:
    """Each row's label given the others, from the cache Z of `newton_schulz`:

    mean = y_i − (ZZᵀy)_i/‖z_i‖²      variance = 1/‖z_i‖²
    """
    z, rows = posterior.cache.channels["z"], posterior.context
    squares = jax.tree.map(jnp.square, z)
    precision = squares.T.times(jnp.ones((z.size, 1), rows.x.dtype))[:, 0]
    precision += 1 - rows.masked(jnp.ones_like(precision))
    dual = z.T.times(posterior.cache.pooled["z", "label"].T)[:, 0]
    return Normal(rows.y - dual / precision, 1 / precision)


def left_out(posteriors: Posterior) -> Normal:
    """Over all draws. Each has seen the row, which its importance weight undoes."""
    parts = jax.lax.map(cavities, posteriors)
    return pooled(jax.nn.softmax(-parts.log_density(posteriors.context.y), 0), parts)
