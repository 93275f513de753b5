"""Counts: f is the log of their rate."""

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


def _tail(k: Array, mean: Array, sd: Array, side: Array) -> Array:
    """y ≤ k exactly when event k + 1 of a unit-rate process comes after time e^f."""
    across = jnp.asarray(_ACROSS, mean.dtype)
    own, centre = across / jnp.sqrt(k + 1), mean - jnp.log1p(k)
    ends = jnp.append(own, jnp.clip(centre + sd * across[3:], own[0], own[-1]))
    u, weights = quadrature.panels(ends)
    shares = jax.nn.softmax((k + 1) * (u - jnp.expm1(u)) + jnp.log(weights))
    return jnp.sum(shares * special.ndtr(side * (u - centre) / sd))


@struct.dataclass
class Counts:
    """Poisson, with a lognormal rate."""

    f: Normal

    @property
    def mean(self) -> Array:
        return self.f.mgf(1.0)

    @property
    def variance(self) -> Array:
        return self.mean + self.mean**2 * jnp.expm1(self.f.variance)

    def log_density(self, y: Array) -> Array:
        found = tabulated.log_predictive(POISSON.at, y, self.f, jnp.zeros_like(y))
        return jnp.where((y < 0) | (y % 1 > 0), -jnp.inf, found)

    def _tail(self, y: Array, side: int) -> Array:
        k = jnp.clip(jnp.floor(y), 0, 1e30)
        found = jnp.vectorize(_tail)(k, self.f.mean, self.f.sd, jnp.full_like(k, side))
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

        high = jnp.ceil(2 * jnp.exp(self.f.mean + 8.5 * self.f.sd) + 100).clip(max=1e30)
        start = jnp.full_like(high, -1), high
        found = jax.lax.while_loop(lambda ends: is_open(ends).any(), halve, start)[1]
        return jnp.where(level < 1, found, jnp.inf)


def _sample(key: Array, f: Array, noise: Array) -> Array:
    return jax.random.poisson(key, jnp.exp(f)).astype(f.dtype)


def _average(f: Normal, noise: Array) -> Counts:
    return Counts(f)


POISSON = Likelihood(log_density, "counts", _sample, _average, takes_exposure=True)
