"""Expectation propagation's work on one row. Everything here is a scalar.

A *site* stands in for the row's likelihood: a pseudo-label t with normal noise of
variance s. The *cavity* is what the other rows say of f at this one. A site is settled
when cavity × site has the mean and the variance of cavity × likelihood.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ppd_icl.distributions import Normal
from ppd_icl.likelihoods import quadrature
from ppd_icl.likelihoods.record import Likelihood, Observation

# The share of its way that a site moves in a sweep: at first, and at most.
RATE, FASTEST = 0.7, 0.95

# s changes by at most this factor in a sweep, and so does any eigenvalue of ZᵀAZ.
FACTOR = 4.0

# s is at most this many times the prior variance. An outlier would ask for s < 0.
FLATTEST = 1e3


class Site(NamedTuple):
    """Attributes:
    rate: the share of its way that it moves. It halves when the site turns back.
    pull, was: at the last sweep, how far the mean was from settled, in sd; and where.
    gap: the greatest of that pull, the mean's move since the sweep before, and the
      relative change that the variance asked for.
    """

    t: Any
    s: Any
    rate: Any
    pull: Any
    was: Any
    gap: Any


def positive(variance: Any, amplitude: Any) -> Any:
    """A linear kernel has no variance at the origin, and a cavity must have some."""
    return variance + (float(jnp.finfo(variance.dtype).eps) * amplitude) ** 2


def marginal(cavity: Normal, t: Array, s: Array) -> Normal:
    share = cavity.variance / (cavity.variance + s)
    return Normal(cavity.mean + share * (t - cavity.mean), share * s)


def _label_for(mean: Array, cavity: Normal, s: Array) -> Array:
    """The t that gives the marginal this mean."""
    return mean + (mean - cavity.mean) * s / cavity.variance


def start(
    likelihood: Likelihood, noise: Any, row: Observation, prior: Array, least: Array
) -> Site:
    """The site that would be right if the row were alone, with s at least `least`."""
    alone = Normal(jnp.zeros_like(prior), prior)
    found = quadrature.tilted(likelihood.of_row(row, noise), alone)[1]
    precision = jnp.clip(1 / found.variance - 1 / prior, 0.25 / prior, 1 / least)
    s = 1 / precision
    t = _label_for(found.mean, alone, s)
    return Site(t, s, RATE + 0 * s, 0 * s, found.mean, 1 + 0 * s)


def update(
    likelihood: Likelihood,
    noise: Any,
    row: Observation,
    prior: Array,
    site: Site,
    cavity: Normal,
) -> Site:
    """One damped step towards settled."""
    now = marginal(cavity, site.t, site.s)
    goal = quadrature.tilted(likelihood.of_row(row, noise), cavity, now)[1]
    wanted = jnp.maximum(
        1 / goal.variance - 1 / cavity.variance, 1 / (FLATTEST * prior)
    )
    pull, change = (goal.mean - now.mean) / now.sd, wanted - 1 / site.s
    turned = pull * site.pull < -0.5 * site.pull**2
    rate = jnp.clip(site.rate * jnp.where(turned, 0.5, 1.2), 0.01, FASTEST)
    s = jnp.clip(1 / (1 / site.s + rate * change), site.s / FACTOR, site.s * FACTOR)
    t = _label_for(now.mean + rate * (goal.mean - now.mean), cavity, s)
    # Many sites that each pull a little can still move the mean a long way together.
    gaps = jnp.stack([pull, change * now.variance, (now.mean - site.was) / now.sd])
    return Site(t, s, rate, pull, now.mean, abs(gaps).max())
