"""The distribution of a label from a log density alone, by quadrature over f and y."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy import special

from ppd_icl.bins import Binned
from ppd_icl.distributions import Normal
from ppd_icl.likelihoods import quadrature
from ppd_icl.likelihoods.supports import Support

# (y, f, noise) to log p(y | f).
Density = Callable[[Array, Array, Array], Array]

CELLS = 192

# A table reaches this many sd into both tails, of f and of y given f together.
_SCORES = np.linspace(-5.25, 5.25, 15)


def _known(log_p: Array) -> Array:
    """A formula such as log y has no value where there is no mass."""
    return jnp.where(jnp.isnan(log_p), -jnp.inf, log_p)


def log_predictive(density: Density, y: Array, f: Normal, noise: Array) -> Array:
    """log E p(y | f), for arrays of one shape."""

    def one(y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        log_p = quadrature.log_average(
            lambda f: density(y, f, noise), Normal(mean, variance)
        )
        return jnp.where(jnp.isnan(y + mean), jnp.nan, _known(log_p))

    return jnp.vectorize(one)(y, f.mean, f.variance, noise)


def scan_labels(
    log_p: Callable[[Array], Array], labels: Support, like: Array
) -> tuple[Array, Array]:
    """Points u around the mode of p(warp(u)), and the log of the mass at each."""

    def on_line(u: Array) -> Array:
        y, slope = jax.jvp(labels.warp, (u,), (jnp.ones_like(u),))
        value = _known(
            log_p(jnp.round(y) if labels.is_discrete else y) + jnp.log(slope)
        )
        return jnp.where(value < jnp.inf, value, -jnp.inf)

    each, reach = jax.vmap(on_line), jnp.full_like(like, 30)
    mode = jnp.sinh(quadrature.zoom(lambda v: each(jnp.sinh(v)), -reach, reach, 10))
    steps = jnp.linspace(-reach, reach, 601) * 1.3
    unit = 1e-9 * (abs(mode) + 1e-3)
    u = mode + unit * jnp.sinh(steps)
    return u, each(u) + jnp.log(unit * jnp.cosh(steps) * (steps[1] - steps[0]))


def _edges(density: Density, labels: Support, f: Normal, noise: Array) -> Array:
    """Quantiles of y given f, at quantiles of f: a little wider than y's own."""
    scores = jnp.asarray(_SCORES, f.mean.dtype)

    def quantiles(z: Array) -> Array:
        at = f.mean + f.sd * z
        u, log_mass = scan_labels(lambda y: density(y, at, noise), labels, at)
        mass = jax.nn.softmax(log_mass)
        levels = special.ndtr(jnp.stack([-abs(z), abs(z)]))
        return jnp.interp(levels, jnp.cumsum(mass) - mass / 2, u)

    low, high = jax.vmap(quantiles)(scores).T  # y may rise or fall with f.
    u = jnp.where(
        scores < 0, jnp.minimum(low, low[::-1]), jnp.maximum(high, high[::-1])
    )
    places = jnp.linspace(scores[0], scores[-1], CELLS + 1)
    edges = labels.warp(jnp.interp(places, scores, jnp.sort(u)))
    if not labels.is_discrete:
        return edges
    index = jnp.arange(CELLS + 1)  # Each cell holds at least one whole number.
    return jax.lax.cummax(jnp.round(edges) - index) + index - 0.5


def _table(density: Density, labels: Support, f: Normal, noise: Array) -> Binned:
    """Two Gauss points in each cell; among whole numbers, the nearest to those."""
    edges = _edges(density, labels, f, noise)
    width = jnp.diff(edges)
    reach = jnp.sqrt((width**2 - labels.is_discrete) / 12)
    y = edges[None, :-1] + jnp.stack([width / 2 - reach, width / 2 + reach])

    def at(y: Array) -> Array:
        y = jnp.round(y) if labels.is_discrete else y
        return _known(quadrature.tilted(lambda f: density(y, f, noise), f)[0])

    log_mass = jax.nn.logsumexp(jnp.vectorize(at)(y), 0) + jnp.log(width)
    return Binned(edges, jax.nn.log_softmax(log_mass))


@struct.dataclass
class Tabulated:
    """Each query has its own cells, [q, CELLS]. Probabilities are good to 0.002."""

    cells: Binned
    f: Normal
    noise: Any
    density: Density = struct.field(pytree_node=False)
    labels: Support = struct.field(pytree_node=False)

    @property
    def is_count(self) -> bool:
        """Whether the labels are whole numbers."""
        return self.labels.is_discrete

    def _each(self, method: Callable[..., Array], *arguments: Array) -> Array:
        return jax.vmap(method)(self.cells, *arguments)

    def _cut(self, y: Array) -> Array:
        return jnp.floor(y) + 0.5 if self.labels.is_discrete else y

    @property
    def mean(self) -> Array:
        return self._each(lambda cells: cells.mean)

    @property
    def variance(self) -> Array:
        spread = self._each(lambda cells: cells.variance)
        return spread - self.labels.is_discrete / 12

    def log_density(self, y: Array) -> Array:
        return log_predictive(self.density, y, self.f, self.noise)

    def cdf(self, y: Array) -> Array:
        return self._each(Binned.cdf, self._cut(y))

    def survival(self, y: Array) -> Array:
        return self._each(Binned.survival, self._cut(y))

    def quantile(self, level: Array) -> Array:
        y = self._each(Binned.quantile, level)
        return jnp.ceil(y - 0.5).clip(0) if self.labels.is_discrete else y


@struct.dataclass
class Binary:
    """A label that is 0 or 1.

    Attributes:
      log_p: of each of the two, [q, 2]. Each is integrated, to keep its digits.
      band: the 5% and 95% quantiles of the probability of a 1, [q, 2].
    """

    log_p: Any
    band: Any

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_p[..., 1])

    @property
    def variance(self) -> Array:
        return jnp.exp(self.log_p.sum(-1))

    def log_density(self, y: Array) -> Array:
        return jnp.select([y == 0, y == 1], jnp.unstack(self.log_p, axis=-1), -jnp.inf)

    def cdf(self, y: Array) -> Array:
        return jnp.select([y < 0, y < 1], [0, jnp.exp(self.log_p[..., 0])], 1)

    def survival(self, y: Array) -> Array:
        return jnp.select([y < 0, y < 1], [1, self.mean], 0)

    def quantile(self, level: Array) -> Array:
        return jnp.where(level > jnp.exp(self.log_p[..., 0]), 1.0, 0.0)

    def crps(self, y: Array) -> Array:
        return (self.mean - y) ** 2


def _binary(density: Density, f: Normal, noise: Array) -> Binary:
    both = jnp.arange(2, dtype=f.mean.dtype)
    log_p = jax.vmap(lambda y: quadrature.tilted(lambda f: density(y, f, noise), f)[0])
    ends = f.quantile(0.05 + 0.9 * both)
    band = jnp.exp(jax.vmap(lambda f: density(both[1], f, noise))(ends))
    return Binary(jax.nn.log_softmax(log_p(both)), jnp.sort(band))


def average(density: Density, labels: Support, f: Normal, noise: Array) -> Any:
    """A few queries at a time, since each takes many evaluations of the density."""
    if labels.is_binary:
        one = functools.partial(_binary, density)
        return jax.lax.map(lambda pair: one(*pair), (f, noise), batch_size=256)
    table = functools.partial(_table, density, labels)
    cells = jax.lax.map(lambda pair: table(*pair), (f, noise), batch_size=8)
    return Tabulated(cells, f, noise, density, labels)
