"""Counts: f is the log of their rate.

Under the negative binomial, each row's rate has a further factor of its own. That is a
gamma variable with mean 1 and sd `noise`, so its shape is r = 1/noise².
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy import special

from ppd_icl.distributions import Normal
from ppd_icl.likelihoods import quadrature, tabulated
from ppd_icl.likelihoods.record import Likelihood

# The log of a gamma variable has a long left tail.
_ACROSS = np.append([-36, -24, -14], quadrature.ACROSS)


def log_density(y: Array, f: Array) -> Array:
    # Written around its peak, so that a large count loses no digits in what varies.
    peak = jnp.maximum(y, 1)
    gap = f - jnp.log(peak)
    top = special.xlogy(y, peak) - peak - special.gammaln(y + 1)
    return y * gap - peak * jnp.expm1(gap) + top


def negative_binomial(y: Array, f: Array, noise: Array) -> Array:
    r, odds = noise**-2, f + 2 * jnp.log(noise)
    ways = -jnp.log(y + r) - special.betaln(y + 1, r)
    return ways - y * jax.nn.softplus(-odds) - r * jax.nn.softplus(odds)


def _tail(k: Array, mean: Array, sd: Array, side: Array, *noise: Array) -> Array:
    """y ≤ k exactly when event k + 1 of a unit-rate process comes after the rate.

    u is the log of that event's time, over k + 1 and over any factor of the row's own.
    """
    across = jnp.asarray(_ACROSS, mean.dtype)
    own, centre = across / jnp.sqrt(k + 1), mean - jnp.log1p(k)
    for width in noise:  # A wide factor has a long tail, and a short sharp side.
        knee = (
            jnp.minimum(0, -2 * jnp.log(width)) + across[3:] * jnp.minimum(width, 1) / 2
        )
        own = jnp.hstack([own, knee, -across * jnp.maximum(width, width**2)])
    ends = jnp.append(own, jnp.clip(centre + sd * across[3:], own.min(), own.max()))
    u, weights = quadrature.panels(ends)
    log_p = negative_binomial if noise else log_density
    # As a function of log rate, the probability of k + 1 is that density of u.
    shares = jax.nn.softmax(log_p(k + 1, u + jnp.log1p(k), *noise) + jnp.log(weights))
    return jnp.sum(shares * special.ndtr(side * (u - centre) / sd))


@struct.dataclass
class Counts:
    """Poisson with a lognormal rate; or, with a `noise`, negative binomial."""

    f: Normal
    noise: Any = None

    is_count = True

    @property
    def mean(self) -> Array:
        return self.f.mgf(1.0)

    @property
    def _spread(self) -> Array:
        return jnp.zeros_like(self.f.mean) if self.noise is None else self.noise

    @property
    def variance(self) -> Array:
        excess = jnp.expm1(self.f.variance + jnp.log1p(self._spread**2))
        return self.mean + self.mean**2 * excess

    def log_density(self, y: Array) -> Array:
        likelihood = POISSON if self.noise is None else NEGATIVE_BINOMIAL
        found = tabulated.log_predictive(likelihood.at, y, self.f, self._spread)
        return jnp.where((y < 0) | (y % 1 > 0), -jnp.inf, found)

    def _tail(self, y: Array, side: int) -> Array:
        k = jnp.clip(jnp.floor(y), 0, 1e30)
        each = self.f.mean, self.f.sd, jnp.full_like(k, side), self.noise
        found = jnp.vectorize(_tail)(k, *jax.tree.leaves(each))
        return jnp.where(y < 0, side < 0, found)

    def cdf(self, y: Array) -> Array:
        return self._tail(y, 1)

    def survival(self, y: Array) -> Array:
        return self._tail(y, -1)

    def quantile(self, level: Array) -> Array:
        """The least whole k with cdf(k) ≥ level, by bisection on a log scale."""
        eps = jnp.finfo(self.f.mean.dtype).eps

        def is_open(ends: tuple[Array, Array]) -> Array:
            return ends[1] - ends[0] > jnp.maximum(1, 8 * eps * ends[1])

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = jnp.floor(jnp.sqrt(low + 2) * jnp.sqrt(high + 2)) - 2
            middle = jnp.where(is_open(ends), jnp.maximum(middle, low + 1), high)
            below = (self.cdf(middle) < level) & is_open(ends)
            return jnp.where(below, middle, low), jnp.where(below, high, middle)

        factor = 2 + 80 * self._spread**2  # The gamma's far end.
        high = factor * (jnp.exp(self.f.mean + 8.5 * self.f.sd) + 50)
        high = jnp.ceil(high).clip(max=1e30)
        start = jnp.full_like(high, -1), high
        found = jax.lax.while_loop(lambda ends: is_open(ends).any(), halve, start)[1]
        return jnp.where(level < 1, found, jnp.inf)

    def crps(self, y: Array) -> Array:
        """Σ_k (cdf(k) − [y ≤ k])², with runs of large k taken at their middle."""
        low, high = (self.quantile(jnp.full_like(y, p)) for p in (1e-4, 1 - 1e-4))
        ratio = (high + 2) / (low + 1)
        ends = jax.vmap(lambda t: jnp.round((low + 1) * ratio**t) - 1)(
            jnp.linspace(0, 1, 128)
        )
        runs = jnp.diff(ends, axis=0, prepend=ends[:1])
        # A run of odd length has a whole number in its middle.
        ends = low[None] + jnp.cumsum(runs + ((runs > 0) & (runs % 2 == 0)), 0)
        ends = jnp.sort(jnp.concatenate([ends, y[None]]), 0)
        middles = jnp.floor((jnp.floor(ends[:-1]) + jnp.ceil(ends[1:]) - 1) / 2)
        gaps = jax.lax.map(self.cdf, middles) - (ends[:-1] >= y[None])
        return jnp.sum(jnp.diff(ends, axis=0) * gaps**2, 0)


def _sample(key: Array, f: Array, noise: Array) -> Array:
    return jax.random.poisson(key, jnp.exp(f)).astype(f.dtype)


def _sample_with_factor(key: Array, f: Array, noise: Array) -> Array:
    first, second = jax.random.split(key)
    factor = jax.random.loggamma(first, noise**-2, f.shape, f.dtype)
    return _sample(second, f + factor + 2 * jnp.log(noise), noise)


def _average(f: Normal, noise: Array) -> Counts:
    return Counts(f)


POISSON = Likelihood(log_density, "counts", _sample, _average, takes_exposure=True)
NEGATIVE_BINOMIAL = Likelihood(
    negative_binomial, "counts", _sample_with_factor, Counts, takes_exposure=True
)
