"""The one kernel of all members, in which the form and the number of columns are data.

Column k puts the distance r_k = |x_k − x′_k|/ℓ_k between two rows. For a code, such as
a category, r_k is 0 or 1/ℓ_k. The covariance is

    α² κ  +  λ² Σ_k x_k x′_k  +  1  +  each row's own error bar²

where the sum is over the numbers, and κ is one of

    product    Π_k (1 − w_k + w_k (1 + r_k) e^(−r_k))
    sum        (1 + m t) e^(−t),  with t = Σ_k r_k, or ½ Σ_k r_k², or √(3 Σ_k r_k²)

The product is the ANOVA kernel: small shares w_k make it additive, and w_k = 0 drops a
column. The sums are the Laplace kernel, RBF, and, with m = 1, Matérn 3/2.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ppd_icl import kernels
from ppd_icl.kernels import matmul
from ppd_icl.support.arrays import namespace

# Columns are taken this many at a time, and a group that is not in use is skipped.
GROUP = 4

# Codes are set this far apart on a circle, where no two come to the same place.
_GOLDEN_ANGLE = 2.399963


class Form(NamedTuple):
    """Which κ a member has. Each field is 0 or 1, so a new form needs no program."""

    is_product: Array | float = 0.0
    is_squared: Array | float = 0.0
    is_matern: Array | float = 0.0


class Column(NamedTuple):
    """The kernel's values for each column, [columns], or for one.

    Attributes:
      scale: 1/ℓ, which is 0 on a column that is not in use.
      share: w, which only the product reads.
      is_code: 1 for a code, and 0 for a number.
      line: λ, or 0 on a column that has no part in the line.
    """

    scale: Array
    share: Array
    is_code: Array
    line: Array


def _distance(column: Column, x: Array, y: Array) -> Array:
    gap = abs(x[:, None] - y[None])
    return column.scale * jnp.minimum(gap, jnp.where(column.is_code, 1, jnp.inf))


def _decay(column: Column, x: Array, y: Array) -> tuple[Array, Array]:
    """r and e^(−r) for one column. It takes an exponential a row, not one a pair."""
    largest = 0.98 * math.log(jnp.finfo(x.dtype).max)
    u, v = ((column.scale * a).clip(-largest, largest) for a in (x, y))
    # Only the ratio that is at most 1 is formed, so that no slope meets an overflow.
    is_less = u[:, None] < v[None]
    up = jnp.where(is_less, kernels.exp(u)[:, None], kernels.exp(v)[None])
    down = jnp.where(is_less, kernels.exp(-v)[None], kernels.exp(-u)[:, None])
    is_apart = (column.is_code > 0) & (x[:, None] != y[None])
    return (
        jnp.where(is_apart, column.scale, abs(u[:, None] - v[None])),
        jnp.where(is_apart, kernels.exp(-column.scale), up * down),
    )


def _row_sums(*matrices: Array) -> Array:
    """Each matrix summed along its rows, in one pass that stores none of them."""
    zeros = (jnp.zeros((), matrices[0].dtype),) * len(matrices)
    sums = jax.lax.reduce(
        matrices, zeros, lambda a, b: jax.tree.map(jnp.add, a, b), (1,)
    )
    return jnp.stack(sums)


@struct.dataclass(eq=False)
class Covariance:
    """A member's kernel. Tokens are [n, columns + 2], with a tag and an error bar last.

    Attributes:
      values: `form`, a `Form`; `columns`, a `Column`; and `signal`, which is α².
    """

    values: dict[str, Any]

    def _power(self, r: Array) -> Array:
        return jnp.where(self.values["form"].is_squared, r * r, r)

    def _fold(
        self, step: Callable, size: int, start: Array, is_on: Array, *x: Array
    ) -> Array:
        """`step(total, column, its values in each x)` over the columns in use."""
        each = jax.tree.map(
            lambda a: a.reshape(-1, size, *a.shape[1:]),
            (self.values["columns"], *(a.T for a in x)),
        )

        def group(total: Array, own: tuple) -> Array:
            for k in range(size):
                total = step(total, *jax.tree.map(lambda a, k=k: a[k], own))
            return total

        @jax.checkpoint
        def if_used(total: Array, own: tuple) -> tuple[Array, None]:
            is_used = is_on & (own[0].scale > 0).any()
            return jax.lax.cond(is_used, group, lambda t, _: t, total, own), None

        return jax.lax.scan(if_used, start, each)[0]

    def curved(self, x: Array, y: Array) -> tuple[Array, Array]:
        """α²κ between rows [n, columns] and [m, columns], and its slope in the sum."""
        form, signal = self.values["form"], self.values["signal"]

        def multiply(total: Array, column: Column, x: Array, y: Array) -> Array:
            r, decay = _decay(column, x, y)
            return total * (1 - column.share + column.share * (1 + r) * decay)

        def add(total: Array, column: Column, x: Array, y: Array) -> Array:
            return total + self._power(_distance(column, x, y))

        zeros = jnp.zeros((len(x), len(y)), x.dtype)
        product = self._fold(multiply, 1, zeros + signal, form.is_product > 0, x, y)
        rate = 1 - form.is_squared / 2 + form.is_matern
        total = self._fold(add, GROUP, zeros, form.is_product == 0, x, y)
        t = jnp.where(form.is_matern, 3**0.5 * kernels.root(total), rate * total)
        decayed = product * kernels.exp(-t)
        return (1 + form.is_matern * t) * decayed, -rate * decayed

    def straight(self, x: Array, y: Array) -> Array:
        """The line's covariance between rows [n, columns] and [m, columns]."""
        return matmul(x * self.values["columns"].line[None] ** 2, y.T)

    def __call__(self, x: Array, y: Array) -> Array:
        (x, tag, bar), (y, other, _) = ((a[:, :-2], *a.T[-2:]) for a in (x, y))
        own = jnp.where(tag[:, None] == other[None], bar[:, None] ** 2, 0)
        return self.curved(x, y)[0] + self.straight(x, y) + 1 + own

    def column_slopes(
        self, x: Array, curved: Array, slope: Array, weights: Array, a: Array
    ) -> Array:
        """How K = α²κ moves with each column's log ℓ and logit w, [2, 2, columns, n].

        For each such derivative D it gives the row sums of `weights` ⊙ D, and then Da.

        Args:
          x: the rows, [n, columns].
          curved, slope: as `curved` gives them, [n, n].
        """
        form, columns = self.values["form"], self.values["columns"]
        common = jnp.where(form.is_product, curved, -(1 + form.is_squared) * slope)
        both = common * weights, common * a[None]

        def of_product(column: Column, x: Array) -> Array:
            r, decay = _decay(column, x, x)
            change = (1 + r) * decay - 1
            ratio = column.share / (1 + column.share * change)
            each = r * r * decay * ratio, (1 - column.share) * change * ratio
            return _row_sums(*(b * d for b in both for d in each)).reshape(2, 2, -1)

        def of_sum(column: Column, x: Array) -> Array:
            power = self._power(_distance(column, x, x))
            sums = _row_sums(*(b * power for b in both))
            return jnp.stack([sums, 0 * sums], 1)

        def one(own: tuple[Column, Array]) -> Array:
            choice = jnp.where(own[0].scale > 0, 1 + (form.is_product > 0), 0)
            unused = jnp.zeros((2, 2, len(x)), x.dtype)
            return jax.lax.switch(choice, [lambda *_: unused, of_sum, of_product], *own)

        return jnp.moveaxis(jax.lax.map(one, (columns, x.T)), 0, 2)

    def coordinates(self, x: Array) -> Array:
        """Coordinates in which tokens that say most of each other are the nearest."""
        form, columns = self.values["form"], self.values["columns"]
        xp, x = namespace(self, x), x[:, :-2]
        # A factor of the product cannot fall below 1 − w, however far the rows are.
        scale = columns.scale * xp.where(form.is_product, columns.share**0.5, 1)
        is_code, angle = columns.is_code[None], _GOLDEN_ANGLE * x
        first = xp.where(is_code, xp.cos(angle), x)
        return xp.hstack([scale[None] * a for a in (first, is_code * xp.sin(angle))])

    def place(self, x: Array) -> Array:
        """`coordinates`. A tree searches faster without those that are always 0."""
        columns, found = self.values["columns"], self.coordinates(x)
        if namespace(found) is jnp:
            return found
        is_used = np.append(columns.scale > 0, columns.scale * columns.is_code > 0)
        return found[:, is_used] if is_used.any() else found[:, :1]
