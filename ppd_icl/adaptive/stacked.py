"""The adaptive estimator's distribution, and the weights of its members.

Each member's label is a rising function of one standard normal z,

    y = warp⁻¹(centre + scale · sinh(δz)/δ)

which is Johnson's SU under the member's transform. Its *tail* δ runs from 0, a normal,
to about 1, like Student's t with 2 or 3 degrees of freedom. Unlike that t, it has a
distribution function in closed form, and all its moments.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy import special, stats

from ppd_icl.adaptive.warp import Warp

# Integrals over z go from −_REACH to _REACH.
_REACH = 9.0


def tail_variance(tail: Any) -> Array:
    """Of sinh(δz)/δ."""
    twice = 2 * tail**2 + 1e-30
    return jnp.expm1(twice) / twice


@struct.dataclass
class Part:
    """A distribution of transformed labels."""

    centre: Any
    scale: Any
    tail: Any

    def at(self, z: Array) -> Array:
        return self.centre + self.scale * jnp.sinh(self.tail * z) / self.tail

    def z(self, value: Array) -> Array:
        return jnp.arcsinh(self.tail * (value - self.centre) / self.scale) / self.tail

    def log_density(self, value: Array) -> Array:
        slope = jnp.hypot(self.scale, self.tail * (value - self.centre))
        return stats.norm.logpdf(self.z(value)) - jnp.log(slope)

    def log_mass(self, low: Array, high: Array) -> Array:
        """Between two values, by the nearer tail."""
        a, b = self.z(low), self.z(high)
        a, b = jnp.where(a + b > 0, -b, a), jnp.where(a + b > 0, -a, b)
        upper = special.log_ndtr(b)
        return upper + jnp.log(-jnp.expm1(special.log_ndtr(a) - upper))

    def scaled(self, factor: Any) -> "Part":
        return Part(self.centre, factor * self.scale, self.tail)

    def widened(self, variance: Array) -> "Part":
        """Plus an independent normal: variances add, and the tail thins in step."""
        own = self.scale**2 * tail_variance(self.tail)
        tail = self.tail * own / (own + variance)
        return Part(self.centre, jnp.sqrt((own + variance) / tail_variance(tail)), tail)


@struct.dataclass
class Stacked:
    """A mixture of H members for each of q queries, in the target's units.

    Attributes:
      weights, parts, warps: their arrays are [q, H], or [1, H].
      low, span: the label at t = 0, and how far it is to t = 1.
      kept, moved: the shares of the mass below 0 that stay there, and that move to 0.
        The rest is dropped, and all is scaled to sum to 1.
    """

    weights: Any
    parts: Part
    warps: Warp
    low: Any
    span: Any
    kept: Any = 1.0
    moved: Any = 0.0

    def _each(self, value: Any) -> Array:
        return jnp.broadcast_to(value, self.parts.centre.shape[:1])

    def _t(self, y: Any) -> Array:
        return (self._each(y)[:, None] - self.low) / self.span

    def _z(self, y: Any) -> Array:
        return self.parts.z(self.warps(self._t(y)))

    def _y(self, z: Array) -> Array:
        return self.low + self.span * self.warps.inverse(self.parts.at(z))

    def _below(self, y: Any, side: Any = 1) -> Array:
        """The members' own P(Y ≤ y); or with side −1, their P(Y > y)."""
        return jnp.sum(self.weights * special.ndtr(side * self._z(y)), 1)

    @property
    def _total(self) -> Array:
        return (self.kept + self.moved) * self._below(0.0) + self._below(0.0, -1)

    def cdf(self, y: Array) -> Array:
        """P(Y ≤ y)."""
        under, own = self._below(0.0), self._below(y)
        above = jnp.maximum(own - (1 - self.kept - self.moved) * under, 0)
        return jnp.minimum(jnp.where(y < 0, self.kept * own, above) / self._total, 1)

    def survival(self, y: Array) -> Array:
        """P(Y > y), which keeps its digits in the upper tail."""
        own = self._below(y, -1)
        more = self.moved * self._below(0.0) + (1 - self.kept) * self._below(0.0, -1)
        return jnp.where(y < 0, self.kept * own + more, own) / self._total

    def log_density(self, y: Array) -> Array:
        """Where mass has moved to 0, it is the log of that probability there."""
        t = self._t(y)
        each = self.parts.log_density(self.warps(t)) + self.warps.log_slope(t)
        log_p = special.logsumexp(each, 1, self.weights) - jnp.log(self.span)
        at_zero = special.logsumexp(special.log_ndtr(self._z(0.0)), 1, self.weights)
        log_p = jnp.where((y == 0) & (self.moved > 0), at_zero, log_p)
        return log_p + jnp.where(y < 0, jnp.log(self.kept), 0) - jnp.log(self._total)

    def quantile(self, level: Array) -> Array:
        """The least y with P(Y ≤ y) ≥ level, found by bisection."""
        level, under = self._each(level), self._below(0.0)
        mass, held = level * self._total, self.kept * under
        is_negative = mass < held
        is_zero = ~is_negative & (mass <= held + self.moved * under) & (self.kept < 1)
        # The members' own level, from the nearer end.
        lower = mass + (1 - self.kept - self.moved) * under
        lower = jnp.where(is_negative, mass / self.kept, lower)
        upper = jnp.where(is_negative, 1 - lower, (1 - level) * self._total)
        side, wanted = jnp.where(lower < upper, 1, -1), jnp.minimum(lower, upper)
        ends = self._y((side * special.ndtri(wanted))[:, None])

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) / 2
            is_short = side * (self._below(middle, side[:, None]) - wanted) < 0
            return jnp.where(is_short, middle, low), jnp.where(is_short, high, middle)

        y = jax.lax.fori_loop(0, 56, halve, (ends.min(1), ends.max(1)))[1]
        y = jnp.where(is_negative | (self.kept == 1), y, jnp.maximum(y, 0))
        return jnp.where(is_zero, 0, jnp.where(level == 0, -jnp.inf, y))

    def _moment(self, about: Array, power: int) -> Array:
        """By Gauss–Legendre in each member's z, from one kink of y to the next."""
        marks = jnp.array([0.0, self.low, self.low + self.span])
        marks = jax.vmap(self._z)(marks).clip(-_REACH, _REACH)
        edge = jnp.full_like(marks[:1], _REACH)
        ends = jnp.sort(jnp.vstack([-edge, marks, edge]), 0)

        def over(low: Array, high: Array, node: Array) -> Array:
            z = (high + low) / 2 + (high - low) / 2 * node[0]
            mass = node[1] * (high - low) / 2 * stats.norm.pdf(z)
            mass *= jnp.where(z < marks[0], self.kept, 1)
            return mass * (self._y(z) - about[:, None]) ** power

        def add(total: Array, node: Array) -> tuple[Array, None]:
            each = jax.vmap(over, (0, 0, None))(ends[:-1], ends[1:], node)
            return total + each.sum(0), None

        nodes = jnp.asarray(np.polynomial.legendre.leggauss(48), ends.dtype).T
        sums = jax.lax.scan(add, jnp.zeros_like(ends[0]), nodes)[0]
        at_zero = self.moved * self._below(0.0) * (-about) ** power
        return (jnp.sum(self.weights * sums, 1) + at_zero) / self._total

    @property
    def mean(self) -> Array:
        about = jnp.sum(self.weights * self._y(0 * self.parts.centre), 1)
        return about + self._moment(about, 1)

    @property
    def variance(self) -> Array:
        return self._moment(self.mean, 2)

    def crps(self, y: Array) -> Array:
        """∫ (F(t) − 1[t ≥ y])² dt, on a grid of each member's quantiles."""
        y, z = self._each(y), jnp.linspace(-6, 6, 49, dtype=y.dtype)
        grid = jax.vmap(lambda z: self._y(z + 0 * self.parts.centre).T)(z)
        grid = jnp.sort(jnp.vstack([grid.reshape(-1, len(y)), y, 0 * y]), 0)

        def over(ends: tuple[Array, Array]) -> Array:
            middle, half = (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2
            nodes = (middle + side * half / 3**0.5 for side in (-1, 1))
            return half * sum((self.cdf(t) - (middle >= y)) ** 2 for t in nodes)

        return jax.lax.map(over, (grid[:-1], grid[1:])).sum(0)


def stack(log_p: Array, mask: Array) -> Array:
    """The weights, [H], that give rows which were left out the best log score.

    It is 200 steps of EM on their log probabilities, [n, H], with a pseudo-count each.
    """

    def step(_: int, weights: Array) -> Array:
        shares = jax.nn.softmax(log_p + jnp.log(weights)[None])
        counts = 1 + jnp.where(mask[:, None], shares, 0).sum(0)
        return counts / counts.sum()

    return jax.lax.fori_loop(0, 200, step, jax.nn.softmax(0 * log_p[0]))
