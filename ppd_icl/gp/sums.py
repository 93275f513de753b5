"""A sum of products of kernels, each on columns of its own. It has no parameters.

A term is one attention head, and its columns are that head's keys and queries. The
heads have the same V, so their patterns are added, and applied once.
"""

import dataclasses
import math
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.kernels import Kernel

# Levels go round a circle in these steps, so that none is much farther than another.
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)


def weight(x: Array, y: Array) -> Array:
    """A term's variance, from a column that holds its amplitude."""
    return x[:, :1] * y[None, :, 0]


def same_level(x: Array, y: Array) -> Array:
    """ρ + (1 − ρ) δ, from the columns √ρ, √(1 − ρ) and the level's code."""
    is_same = x[:, 2:] == y[None, :, 2]
    return weight(x, y) + is_same * weight(x[:, 1:], y[:, 1:])


class Factor(NamedTuple):
    kernel: Kernel
    start: int
    stop: int

    def of(self, x: Any) -> Any:
        return x[:, self.start : self.stop]


@dataclasses.dataclass(frozen=True)
class Sum:
    """Each term's first factor is its `weight`."""

    terms: tuple[tuple[Factor, ...], ...]

    def __call__(self, x: Array, y: Array) -> Array:
        values: Any = [[f.kernel(f.of(x), f.of(y)) for f in t] for t in self.terms]
        return cast(Array, sum(map(math.prod, values)))

    def _factors(self) -> list[Factor]:
        return [factor for term in self.terms for factor in term[1:]]

    def place(self, x: NDArray) -> NDArray:
        """Trends and offsets say nothing of nearness, unless there is nothing else."""

        def coordinates(factor: Factor) -> NDArray:
            if factor.kernel is not same_level:
                return factor.of(x)
            _, apart, code = factor.of(x).T
            turn = apart * np.exp(1j * _GOLDEN_ANGLE * code)
            return np.column_stack([turn.real, turn.imag])

        idle = (weight, same_level, kernels.linear)
        terms = [t for t in self.terms if any(f.kernel not in idle for f in t)]
        local = [f for t in terms for f in t[1:] if f.kernel is not kernels.linear]
        blocks = [coordinates(factor) for factor in local or self._factors()]
        return np.hstack(blocks or [0 * x[:, :1]])

    def radius(self, x: Array) -> Array:
        rounded = (f for f in self._factors() if f.kernel is not same_level)
        each = (kernels.radius(f.kernel, f.of(x)) for f in rounded)
        return sum(each, jnp.asarray(len(self._factors()), x.dtype))

    def last_alone(self, x: NDArray) -> NDArray:
        """Queries that ask for the last term of f, at the same places."""
        is_kept = ~np.isin(range(x.shape[1]), [t[0].start for t in self.terms[:-1]])
        return x * is_kept
