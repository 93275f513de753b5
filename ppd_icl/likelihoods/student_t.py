"""Student-t noise, for outliers: normal noise whose precision is gamma-distributed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy import stats
from scipy import special

from ppd_icl.distributions import Mixture, Normal
from ppd_icl.errors import require
from ppd_icl.likelihoods.record import Likelihood

DF = 4.0

# E exp(tY) is infinite, so it is taken over this central share of the distribution.
CENTRAL = 0.99


@struct.dataclass
class HeavyTailed(Mixture):
    """Its parts hold the probabilities. Too much of the variance lies beyond them."""

    total_variance: Array

    @property
    def variance(self) -> Array:
        return self.total_variance

    def mgf(self, t: Array | float) -> Array:
        """Given that Y is in its `CENTRAL` share. The parts have one centre."""
        reach = (self.quantile((1 + CENTRAL) / 2) - self.mean)[..., None]
        sd = self.parts.sd
        high, low = (stats.norm.logcdf(e / sd - t * sd) for e in (reach, -reach))
        inside = jnp.exp((t * sd) ** 2 / 2 + high) * -jnp.expm1(low - high)
        return jnp.exp(t * self.mean) * self._average(inside) / CENTRAL


def _average(df: float, f: Normal, noise: Array) -> HeavyTailed:
    """The trapezoid rule in the log of the precision, which converges geometrically."""
    sd = (2 / df) ** 0.5
    u = np.linspace(-50 / df - 7 * sd, np.log1p(30 / df + 7 * sd), 96)
    weights, widths = (
        jnp.broadcast_to(a.astype(f.mean.dtype), (*f.mean.shape, len(u)))
        for a in (special.softmax(df / 2 * (u - np.expm1(u))), np.exp(-u))
    )
    variances = f.variance[..., None] + noise[..., None] ** 2 * widths
    parts = Normal(jnp.broadcast_to(f.mean[..., None], variances.shape), variances)
    added = noise**2 * df / (df - 2) if df > 2 else jnp.inf
    return HeavyTailed(weights, parts, f.variance + added)


def _log_density(df: float, y: Array, f: Array, noise: Array) -> Array:
    return stats.t.logpdf(y, df, f, noise)


def _sample(df: float, key: Array, f: Array, noise: Array) -> Array:
    return f + noise * jax.random.t(key, df, f.shape, f.dtype)


def _weight(df: float, y: Array, f: Normal, noise: Array) -> Array:
    """About the expected precision of this label's noise, over the usual one."""
    return (df + 1) / (df + ((y - f.mean) ** 2 + f.variance) / noise**2)


@functools.cache
def student_t(df: float) -> Likelihood:
    require(1 < df <= 1e6, f"df is {df}; use above 1 and up to 1e6, such as {DF:g}")
    parts: list[Any] = [_log_density, _sample, _average, _weight]
    density, sample, average, weight = (functools.partial(f, df) for f in parts)
    return Likelihood(density, "real", sample, average, additive=True, weight=weight)
