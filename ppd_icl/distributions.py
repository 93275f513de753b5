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
    """Normal distributions N(μ, τ), usually one for each query.

    Attributes:
      mean: μ, [...], in the labels' units.
      variance: τ, [...], in the labels' units squared.
    """

    mean: Any
    variance: Any

    @property
    def sd(self) -> Array:
        """The standard deviation √τ, [...]."""
        return jnp.sqrt(self.variance)

    def log_density(self, y: Array) -> Array:
        """The natural log of the density at y.

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
        return stats.norm.logpdf(y, self.mean, self.sd)

    def cdf(self, y: Array) -> Array:
        """P(Y ≤ y).

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
        return special.ndtr((y - self.mean) / self.sd)

    def survival(self, y: Array) -> Array:
        """P(Y > y), which keeps its digits in the upper tail.

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
        return special.ndtr((self.mean - y) / self.sd)

    def quantile(self, level: Array | float) -> Array:
        """The least y with P(Y ≤ y) ≥ level.

        Args:
          level: a probability from 0 to 1, or one for each distribution.
        """
        return self.mean + self.sd * special.ndtri(level)

    def crps(self, y: Array) -> Array:
        """The continuous ranked probability score, in y's units. Lower is better.

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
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
    """Mixtures of H normal distributions, Σₕ wₕ N(μₕ, τₕ).

    Attributes:
      weights: w, [..., H], summing to 1 over the last axis.
      parts: the normal distributions, [..., H].
    """

    weights: Any
    parts: Normal

    def _average(self, values: Array) -> Array:
        return jnp.sum(self.weights * values, -1)

    @property
    def mean(self) -> Array:
        """The mean, [...], in the labels' units."""
        return self._average(self.parts.mean)

    @property
    def variance(self) -> Array:
        """The variance, [...], in the labels' units squared."""
        offset = self.parts.mean - self.mean[..., None]
        return self._average(self.parts.variance + offset**2)

    def log_density(self, y: Array) -> Array:
        """The natural log of the density at y.

        Args:
          y: values in the labels' units, [...].
        """
        parts = self.parts.log_density(y[..., None])
        return special.logsumexp(parts + jnp.log(self.weights), -1)

    def cdf(self, y: Array) -> Array:
        """P(Y ≤ y).

        Args:
          y: values in the labels' units, [...].
        """
        return self._average(self.parts.cdf(y[..., None]))

    def survival(self, y: Array) -> Array:
        """P(Y > y), which keeps its digits in the upper tail.

        Args:
          y: values in the labels' units, [...].
        """
        return self._average(self.parts.survival(y[..., None]))

    def mgf(self, t: Array | float) -> Array:
        return self._average(self.parts.mgf(t))

    def quantile(self, level: Array | float) -> Array:
        """The least y with P(Y ≤ y) ≥ level, found by bisection.

        Args:
          level: a probability from 0 to 1, or one for each distribution.
        """
        level = jnp.broadcast_to(level, self.weights.shape[:-1])
        ends = self.parts.quantile(level[..., None])

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) / 2
            below = self.cdf(middle) < level
            return jnp.where(below, middle, low), jnp.where(below, high, middle)

        bracket = jax.lax.fori_loop(0, 64, halve, (ends.min(-1), ends.max(-1)))
        # Bisection has no slope of its own. A Newton step of no length gives it one.
        y = jax.lax.stop_gradient(bracket[1])
        gap, density = self.cdf(y) - level, jnp.exp(self.log_density(y))
        density = jax.lax.stop_gradient(jnp.where(density > 0, density, 1))
        return y - (gap - jax.lax.stop_gradient(gap)) / density

    def crps(self, y: Array) -> Array:
        """The continuous ranked probability score, in y's units. Lower is better.

        It is `E|Y − y| − ½ E|Y − Y'|`.

        Args:
          y: values in the labels' units, [...].
        """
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
