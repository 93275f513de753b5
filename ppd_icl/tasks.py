"""What a model is shown, and what it is asked."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ppd_icl.kernels import check_rows
from ppd_icl.support import arrays


@struct.dataclass
class Context:
    """The observed rows.

    Attributes:
      x: features, [n, d].
      y: labels, [n]. `condition` also takes [n, k], for k targets.
      mask: False on padding, [n]. None if there is no padding.
      extra: further input channels of the context tokens, each [n]. `forward`
        also takes [q, n], a row for each query.
    """

    x: Any
    y: Any
    mask: Any = None
    extra: dict[str, Any] = struct.field(default_factory=dict)

    @property
    def count(self) -> Any:
        """Of the rows that are not padding."""
        return len(self.y) if self.mask is None else jnp.sum(self.mask)

    def masked(self, values: Array) -> Array:
        """`values`, [..., n], with zeros on padding."""
        if self.mask is None:
            return values
        mask = jnp.expand_dims(self.mask, range(values.ndim - 1))
        return jnp.where(mask, values, 0)

    def take(self, index: Any) -> "Context":
        """The rows at these places, or in this slice."""
        return jax.tree.map(lambda a: a[index], self)

    def padded(self, size: int) -> "Context":
        """Unmasked rows, with zeros up to `size`, and a mask that marks those."""
        rows = jax.tree.map(lambda a: arrays.padded(a, size), self)
        return dataclasses.replace(rows, mask=np.arange(size) < len(self.y))

    def first_target(self) -> "Context":
        return self if self.y.ndim == 1 else dataclasses.replace(self, y=self.y[:, 0])

    def cleaned(self, queries: Array | None = None, several: bool = False) -> "Context":
        """The same context with zeros in its padding, whatever was there.

        It checks the ranks, shapes and types of the rows, and of any queries. Only
        `several` allows labels of rank 2.
        """
        chex.assert_rank([self.x, self.y], [2, {1, 2} if several else 1])
        chex.assert_equal_shape_prefix([self.x, self.y], 1)
        chex.assert_type(self.x, float)
        if queries is not None:
            check_rows(self.x, queries)
        x, y = jnp.asarray(self.x), jnp.asarray(self.y, self.x.dtype)
        return Context(self.masked(x.T).T, self.masked(y.T).T, self.mask, self.extra)


@struct.dataclass
class Task:
    """One prediction problem, with its answer.

    Attributes:
      context: the observed rows.
      queries: the points to predict at, [q, d].
      targets: a label for each query, [q].
      truth: the true PPD at each query, a `Normal` or a `Mixture`; None if there is no
        closed form. A GP's is given the hyperparameters that it was drawn with.
      gp: those hyperparameters, or None for a simulator's task.
    """

    context: Context
    queries: Array
    targets: Array
    truth: Any = None
    gp: Any = None


# A table that a search may refit for each new row is padded to at least this size. A
# whole search on so many rows takes less time than one compilation.
SEARCH_SIZE = 80


def padded_size(n: int, is_fine: bool = False) -> int:
    """The size class of n rows. Tables of one class share their compiled programs.

    The classes are 16, 24, 32, 48, 64, 96 and so on. Two to an octave bound the number
    of compilations by 2 log₂ n.

    Args:
      is_fine: for work of n³, in which padding is dear. The classes are then
        `SEARCH_SIZE`, multiples of 64 up to 1,024, and multiples of 128.
    """
    if is_fine:
        unit = 64 if n <= 1024 else 128
        return SEARCH_SIZE if unit < n <= SEARCH_SIZE else n + -n % unit
    power = 1 << max(n - 1, 15).bit_length()
    return power * 3 // 4 if 16 < n <= power * 3 // 4 else power
