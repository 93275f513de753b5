"""A kernel with more to it than lengthscales, as a map of the features and a `Sum`.

    κ = Σ_h α_h² Π κ_hf · Π_c (ρ_c + (1 − ρ_c) δ_c)  +  Σ_c a_c² δ_c  +  any constant

Every parameter is in the map: it turns and scales the features, winds a periodic one
round a circle, and adds a column for each amplitude. So the solvers, their bounds and
the neighbours see an ordinary kernel. δ_c is 1 where two rows share category c's level.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jax import Array

from ppd_icl.gp import sums
from ppd_icl.kernels import Kernel

# Parameters by name, each a vector, in standard units.
Values = dict[str, Any]


class Part(NamedTuple):
    """One kernel of a product. The last three fields are names of parameters.

    Attributes:
      columns, groups: the features that it reads, and the lengthscale of each.
    """

    kernel: Kernel
    columns: tuple[int, ...]
    groups: tuple[int, ...]
    lengthscale: str
    angle: str | None = None
    period: str | None = None


class Term(NamedTuple):
    """With a linear part it needs no amplitude, since only α/ℓ would matter."""

    amplitude: str | None
    parts: tuple[Part, ...]


class Category(NamedTuple):
    column: int
    amplitude: str
    correlation: str


def _turned(x: Any, angles: Any, xp: Any) -> Any:
    """One turn for each pair of axes. Of two, the first goes anticlockwise."""
    axes = list(x.T)
    for angle, (i, j) in zip(
        angles, itertools.combinations(range(len(axes)), 2), strict=True
    ):
        cos, sin = xp.cos(angle), xp.sin(angle)
        axes[i], axes[j] = cos * axes[i] + sin * axes[j], cos * axes[j] - sin * axes[i]
    return xp.stack(axes, axis=1)


def _block(part: Part, values: Values, x: Any, xp: Any) -> Any:
    x, lengthscale = x[:, np.array(part.columns)], values[part.lengthscale]
    if part.period:  # RBF on a circle is exp(−2 sin²(π Δ/p) / ℓ²).
        phase = 2 * np.pi * x / values[part.period][0]
        return xp.hstack([xp.cos(phase), xp.sin(phase)]) / lengthscale[0]
    x = _turned(x, values[part.angle], xp) if part.angle else x
    return x / lengthscale[np.array(part.groups)][None]


@dataclasses.dataclass(frozen=True)
class Formula:
    terms: tuple[Term, ...]
    categories: tuple[Category, ...] = ()

    @property
    def amplitudes(self) -> list[str | None]:
        return [t.amplitude for t in self.terms] + [
            c.amplitude for c in self.categories
        ]

    def amplitude(self, values: Values) -> Any:
        """Of all terms together."""
        return sum(values[k][0] ** 2 if k else 1.0 for k in self.amplitudes) ** 0.5

    def _blocks(
        self, values: Values, x: Any, constant: Any, unit: Any
    ) -> Iterator[list]:
        """For each term, its kernels with the columns that they read."""
        xp = x.__array_namespace__()
        ones = xp.ones_like(x[:, :1])

        def weight(name: str | None) -> tuple[Kernel, Any]:
            return sums.weight, ones * (values[name][0] if name else 1.0) / unit

        def levels(column: int, shared: Any, apart: Any) -> tuple[Kernel, Any]:
            columns = [ones * shared, ones * apart, x[:, column : column + 1]]
            return sums.same_level, xp.hstack(columns)

        rho = [(c.column, values[c.correlation][0]) for c in self.categories]
        for term in self.terms:
            yield [
                weight(term.amplitude),
                *((part.kernel, _block(part, values, x, xp)) for part in term.parts),
                *(levels(column, r**0.5, (1 - r) ** 0.5) for column, r in rho),
            ]
        for category in self.categories:
            yield [weight(category.amplitude), levels(category.column, 0.0, 1.0)]
        if constant:
            yield [(sums.weight, ones * constant / unit)]

    def lift(
        self, values: Values, x: Any, constant: float = 0.0, unit: float = 1.0
    ) -> tuple[sums.Sum, Any]:
        """The kernel, and the features that it reads, in NumPy or in JAX as x is.

        Args:
          constant: the prior sd of an unknown mean, which is then the last term.
          unit: divides every amplitude.
        """
        terms, columns, start = [], [], 0
        for blocks in self._blocks(values, x, constant, unit):
            factors = []
            for kernel, block in blocks:
                factors.append(
                    sums.Factor(kernel, start, start := start + block.shape[1])
                )
                columns.append(block)
            terms.append(tuple(factors))
        return sums.Sum(tuple(terms)), x.__array_namespace__().hstack(columns)

    def features(self, values: Values, constant: float, unit: float, x: Any) -> Any:
        return self.lift(values, x, constant, unit)[1]


@struct.dataclass
class FormulaGP:
    """What a fit differentiates, in place of a `GP`."""

    values: Values
    noise: Any
    formula: Formula = struct.field(pytree_node=False)
    constant: float = struct.field(pytree_node=False, default=0.0)

    @property
    def amplitude(self) -> Any:
        return self.formula.amplitude(self.values)

    def covariance(self, x: Array, y: Array) -> Array:
        kernel, left = self.formula.lift(self.values, x, self.constant)
        return kernel(
            left,
            left if y is x else self.formula.lift(self.values, y, self.constant)[1],
        )
