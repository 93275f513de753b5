"""Continuous predictive distributions. Leading axes are batch axes."""

from typing import Any

import einops
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy import special, stats


def _expected_distance(mean: Array, variance: Array) -> Array:
    """E|Z| for Z ~ N(mean, variance)."""
    sd = jnp.sqrt(variance)
    return 2 * sd * stats.norm.pdf(mean / sd) + mean * special.erf(mean / sd / 2**0.5)


@struct.dataclass
class Normal:
    """N(μ, τ)."""

    mean: Any
    variance: Any

    @property
    def sd(self) -> Array:
        return jnp.sqrt(self.variance)

    def log_density(self, y: Array) -> Array:
        return stats.norm.logpdf(y, self.mean, self.sd)

    def cdf(self, y: Array) -> Array:
        return special.ndtr((y - self.mean) / self.sd)

    def survival(self, y: Array) -> Array:
        """P(Y > y), which keeps its digits in the upper tail."""
        return special.ndtr((self.mean - y) / self.sd)

    def quantile(self, level: Array | float) -> Array:
        return self.mean + self.sd * special.ndtri(level)

    def crps(self, y: Array) -> Array:
        spread = self.sd / jnp.sqrt(jnp.pi)
        return _expected_distance(self.mean - y, self.variance) - spread

    def mgf(self, t: Array | float) -> Array:
        """E exp(tY)."""
        return jnp.exp(t * self.mean + t**2 * self.variance / 2)

    def kl(self, other: "Normal") -> Array:
        """KL(self ‖ other)."""
        ratio = self.variance / other.variance
        shift = (self.mean - other.mean) ** 2 / other.variance
        return 0.5 * (ratio + shift - 1 - jnp.log(ratio))

    def as_mixture(self) -> "Mixture":
        parts = Normal(self.mean[..., None], self.variance[..., None])
        return Mixture(jnp.ones_like(parts.mean), parts)


@struct.dataclass
class Mixture:
    """Σ_h w_h N(μ_h, τ_h), with h on the last axis of `weights` and `parts`."""

    weights: Any
    parts: Normal

    def _average(self, values: Array) -> Array:
        return jnp.sum(self.weights * values, -1)

    @property
    def mean(self) -> Array:
        return self._average(self.parts.mean)

    @property
    def variance(self) -> Array:
        offset = self.parts.mean - self.mean[..., None]
        return self._average(self.parts.variance + offset**2)

    def log_density(self, y: Array) -> Array:
        parts = self.parts.log_density(y[..., None])
        return special.logsumexp(parts + jnp.log(self.weights), -1)

    def cdf(self, y: Array) -> Array:
        return self._average(self.parts.cdf(y[..., None]))

    def survival(self, y: Array) -> Array:
        return self._average(self.parts.survival(y[..., None]))

    def mgf(self, t: Array | float) -> Array:
        return self._average(self.parts.mgf(t))

    def quantile(self, level: Array | float) -> Array:
        """By bisection between the least and the greatest of the parts' quantiles."""
        level = jnp.broadcast_to(level, self.weights.shape[:-1])
        ends = self.parts.quantile(level[..., None])

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) / 2
            below = self.cdf(middle) < level
            return jnp.where(below, middle, low), jnp.where(below, high, middle)

        return jax.lax.fori_loop(0, 64, halve, (ends.min(-1), ends.max(-1)))[1]

    def crps(self, y: Array) -> Array:
        """E|Y − y| − ½ E|Y − Y'|."""
        mean, variance = self.parts.mean, self.parts.variance
        pairs = _expected_distance(
            mean[..., None] - mean[..., None, :],
            variance[..., None] + variance[..., None, :],
        )
        spread = jnp.sum(pairs * self.weights[..., None, :], -1)
        error = _expected_distance(mean - y[..., None], variance)
        return self._average(error - spread / 2)

    def as_mixture(self) -> "Mixture":
        return self


def mix(log_likelihoods: Array, parts: Normal) -> Mixture:
    """Bayes' rule over H equally likely settings: [H] and [H, q] to a mixture."""
    parts = jax.tree.map(lambda a: einops.rearrange(a, "h q -> q h"), parts)
    weights = jax.nn.softmax(log_likelihoods)
    return Mixture(jnp.broadcast_to(weights, parts.mean.shape), parts)
