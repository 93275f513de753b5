"""How far a binned prediction is from the truth, query by query."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.bins import Binned
from ppd_icl.distributions import Mixture, Normal

LEVELS = (50, 90, 95)


def binned_tv(p: Binned, q: Binned) -> Array:
    """Total variation between two vectors of bin probabilities."""
    return jnp.sum(jnp.abs(p.probabilities - q.probabilities), -1) / 2


def binned_kl(p: Binned, q: Binned) -> Array:
    """A probability of q that has underflowed counts as the least positive number."""
    log_q = jnp.asarray(q.log_probabilities)
    log_q = jnp.where(log_q == -jnp.inf, jnp.log(jnp.finfo(log_q.dtype).tiny), log_q)
    log_ratio = jnp.where(p.probabilities > 0, p.log_probabilities - log_q, 0)
    return jnp.sum(p.probabilities * log_ratio, -1)


def continuous_tv(truth: Normal | Mixture, q: Binned) -> Array:
    """Total variation between the truncated truth and q's stepped density.

    For a normal it is exact: the truth exceeds a bin's level on one interval. A
    mixture is integrated on 16 parts of each bin.
    """
    if isinstance(truth, Mixture):
        parts = 16
        index = jnp.arange((len(q.edges) - 1) * parts + 1) / parts
        edges = jnp.interp(index, jnp.arange(len(q.edges)), q.edges)
        finer = jnp.repeat(q.log_probabilities, parts, -1) - jnp.log(parts)
        return binned_tv(bins.integrate(truth, edges), Binned(edges, finer))

    edges = jnp.expand_dims(q.edges, range(truth.mean.ndim))
    p = Normal(truth.mean[..., None], truth.variance[..., None])
    # Mirrored so that the mean is left of centre, where the tails keep their digits.
    side = jnp.where(p.mean > (edges[..., :1] + edges[..., -1:]) / 2, 1, -1)

    def mass(low: Array, high: Array) -> Array:
        ends = [jax.scipy.special.ndtr(side * (y - p.mean) / p.sd) for y in (low, high)]
        return jnp.abs(ends[1] - ends[0])

    inside = mass(edges[..., :1], edges[..., -1:])
    log_level = q.log_probabilities - jnp.log(jnp.diff(edges))
    drop = p.log_density(p.mean) - jnp.log(inside) - log_level
    reach = p.sd * jnp.sqrt(2 * jnp.maximum(drop, 0))
    low, high = (
        jnp.clip(p.mean + s * reach, edges[..., :-1], edges[..., 1:]) for s in (-1, 1)
    )
    return jnp.sum(mass(low, high) / inside - jnp.exp(log_level) * (high - low), -1)


def _against_labels(q: Binned, targets: Array, is_discrete: bool) -> dict[str, Array]:
    """What needs no truth. An interval covers a whole number by its share of a bin."""
    inside = jnp.clip(targets, q.edges[1], q.edges[-1])  # End bins take the rest.
    values = {
        "log_score": -q.log_density(inside),
        "crps": q.crps(targets),
        "prediction_mse": (q.mean - targets) ** 2,
    }
    if is_discrete:
        whole = jnp.expand_dims(bins.midpoints(q.edges), range(targets.ndim))
        steps = whole >= targets[..., None]
        values["crps"] = jnp.sum((jnp.cumsum(q.probabilities, -1) - steps) ** 2, -1)
    for level in LEVELS:
        low, high = q.quantile(0.5 - level / 200), q.quantile(0.5 + level / 200)
        share = jnp.minimum(high, targets + 0.5) - jnp.maximum(low, targets - 0.5)
        is_hit = (low <= targets) & (targets <= high)
        values[f"coverage_{level}"] = share.clip(0) if is_discrete else 1.0 * is_hit
        values[f"width_{level}"] = high - low
    return values


@jax.jit(static_argnames="is_discrete")
def compare(
    q: Binned, truth: Any, targets: Array, is_discrete: bool = False
) -> dict[str, Array]:
    """Every metric, for each query. Lower is better, except for coverage.

    Coverage is the truth's own mass in the central interval. That has the mean
    of counting hits, and far less noise.

    Args:
      truth: a closed form, an oracle's bins, or None for the metrics that need none.
    """
    values = _against_labels(q, targets, is_discrete)
    if truth is None:
        return values
    p = truth if isinstance(truth, Binned) else bins.integrate(truth, q.edges)
    gaps = {"binned_tv": binned_tv(p, q)}
    if p is not truth:
        gaps["continuous_tv"] = continuous_tv(truth, q)
    values = gaps | {"kl": binned_kl(p, q)} | values
    values |= {
        "first_moment_mse": (q.mean - p.mean) ** 2,
        "second_moment_mse": (q.variance + q.mean**2 - p.variance - p.mean**2) ** 2,
        "true_width_90": p.quantile(0.95) - p.quantile(0.05),
    }
    for level in LEVELS:
        low, high = q.quantile(0.5 - level / 200), q.quantile(0.5 + level / 200)
        values[f"coverage_{level}"] = truth.cdf(high) - truth.cdf(low)
    return values
