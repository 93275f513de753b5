"""A distribution with a constant density on each bin. Leading axes are batch axes."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.distributions import Mixture, Normal
from ppd_icl.histogram import Histogram


def equal_edges(low: Array | float, high: Array | float, bins: int) -> Array:
    """The C + 1 edges that cut (low, high] into equal bins."""
    return jnp.linspace(low, high, bins + 1)


def midpoints(edges: Array) -> Array:
    return (edges[..., 1:] + edges[..., :-1]) / 2


def _take(values: Array, index: Array) -> Array:
    values = jnp.broadcast_to(values, (*index.shape, values.shape[-1]))
    return jnp.take_along_axis(values, index[..., None], -1)[..., 0]


@struct.dataclass
class Binned:
    """Probabilities on the bins (edges[c], edges[c + 1]].

    Attributes:
      edges: increasing, [C + 1].
      log_probabilities: [..., C], summing to 1 over the bins.
      outside: [...], the mass that the distribution had beyond the edges before
        it was cut to them. Every summary below describes the cut distribution,
        so none is to be trusted unless this is small.
    """

    edges: Any
    log_probabilities: Any
    outside: Any = 0.0

    @property
    def probabilities(self) -> Array:
        """The probability of each bin, [..., C]."""
        return jnp.exp(self.log_probabilities)

    @property
    def _edges(self) -> Array:
        return jnp.expand_dims(self.edges, range(self.log_probabilities.ndim - 1))

    @property
    def _widths(self) -> Array:
        return jnp.diff(self._edges)

    @property
    def mean(self) -> Array:
        """The mean, [...], in the labels' units."""
        return jnp.sum(self.probabilities * midpoints(self._edges), -1)

    @property
    def variance(self) -> Array:
        """The variance, [...], in the labels' units squared."""
        offset = midpoints(self._edges) - self.mean[..., None]
        return jnp.sum(self.probabilities * (offset**2 + self._widths**2 / 12), -1)

    def mgf(self, t: Array | float) -> Array:
        """E exp(tY), for t ≠ 0."""
        within = jnp.expm1(t * self._widths) / (t * self._widths)
        return jnp.sum(
            jnp.exp(self.log_probabilities + t * self._edges[..., :-1]) * within, -1
        )

    def _batched(self, y: Array | float) -> Array:
        batch = self.log_probabilities.shape[:-1]
        return jnp.broadcast_to(y, jnp.broadcast_shapes(jnp.shape(y), batch))

    def _as_histogram(self, method: Callable, y: Array | float) -> Array:
        """A method of `Histogram`, on one row of bins for each value of y."""
        y, count = self._batched(y), len(self.edges) - 1
        p = jnp.broadcast_to(self.probabilities, (*y.shape, count)).reshape(-1, count)
        rows = Histogram(self.edges[None], p, jnp.zeros(len(p), p.dtype))
        return method(rows, y.ravel()).reshape(y.shape)

    def log_probability(self, y: Array | float) -> Array:
        """Of the bin that holds y; the end bins take what lies beyond them."""
        index = jnp.searchsorted(self.edges[1:-1], self._batched(y))
        return _take(self.log_probabilities, index)

    def log_density(self, y: Array | float) -> Array:
        """The natural log of the density at y; −inf outside the edges.

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
        y = self._batched(y)
        width = jnp.diff(self.edges)[jnp.searchsorted(self.edges[1:-1], y)]
        inside = (y > self.edges[0]) & (y <= self.edges[-1])
        return jnp.where(inside, self.log_probability(y) - jnp.log(width), -jnp.inf)

    def cdf(self, y: Array | float) -> Array:
        """P(Y ≤ y).

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
        return self._as_histogram(Histogram.cdf, y)

    def survival(self, y: Array | float) -> Array:
        """P(Y > y), which keeps its digits in the upper tail.

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
        return self._as_histogram(Histogram.survival, y)

    def quantile(self, level: Array | float) -> Array:
        """The least y with P(Y ≤ y) ≥ level.

        Args:
          level: a probability from 0 to 1, or one for each distribution.
        """
        return self._as_histogram(Histogram.quantile, level)

    def sample(self, key: Array, count: int) -> Array:
        """Independent draws, [count, ...].

        Args:
          key: a JAX random key.
          count: how many to draw from each distribution.
        """
        p = self.log_probabilities
        levels = jax.random.uniform(key, (count, *p.shape[:-1]), p.dtype)
        return jax.vmap(self.quantile)(levels)

    def crps(self, y: Array | float) -> Array:
        """The continuous ranked probability score, in y's units. Lower is better.

        It is ∫ (F(t) − 1[t ≥ y])² dt, exactly, since F is linear on each bin.

        Args:
          y: values in the labels' units: one, or one for each distribution.
        """
        return self._as_histogram(Histogram.crps, y)


def mass_outside(distribution: Any, edges: Array) -> Array:
    low, high = (jnp.full_like(distribution.mean, edge) for edge in edges[[0, -1],])
    return distribution.cdf(low) + distribution.survival(high)


def _normal_masses(mixture: Mixture, edges: Array) -> Array:
    mean, sd = mixture.parts.mean[..., None], mixture.parts.sd[..., None]
    z = (jnp.expand_dims(edges, range(mean.ndim - 1)) - mean) / sd
    # Differences of the nearer tail keep their digits on both sides of the mean.
    tail = jax.scipy.special.ndtr(-jnp.abs(z))
    left, right = tail[..., :-1], tail[..., 1:]
    straddles = (z[..., :-1] < 0) & (z[..., 1:] > 0)
    mass = jnp.where(straddles, 1 - left - right, jnp.abs(right - left))
    return jnp.sum(mixture.weights[..., None] * mass, -2)


def _masses(distribution: Any, edges: Array) -> Array:
    def tails(edge: Array) -> tuple[Array, Array]:
        y = jnp.full_like(distribution.mean, edge)
        return distribution.cdf(y), distribution.survival(y)

    below, above = (jnp.moveaxis(a, 0, -1) for a in jax.lax.map(tails, edges))
    return abs(jnp.where(below[..., 1:] < 0.5, jnp.diff(below), jnp.diff(above)))


def integrate(distribution: Any, edges: Array) -> Binned:
    """The exact bin probabilities of a distribution truncated to the edges."""
    chex.assert_rank(edges, 1)
    if type(distribution) in (Normal, Mixture):
        mass = _normal_masses(distribution.as_mixture(), edges)
    else:
        mass = _masses(distribution, edges)
    log_probabilities = jnp.log(mass / mass.sum(-1, keepdims=True))
    return Binned(edges, log_probabilities, mass_outside(distribution, edges))
