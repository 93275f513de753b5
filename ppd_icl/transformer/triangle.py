"""A wide channel of the cache: [n, n], with a row for each token.

A span writes only its own places, on its own rows and on earlier ones. So the matrix
is block upper triangular, which halves its memory and the cost of every product.
"""

from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ppd_icl.kernels import matmul


def _tiles(spans: Any) -> Any:
    return spans * (spans + 1) // 2


@struct.dataclass
class Triangle:
    """Loops visit only the tiles in use, so one program serves a range of n.

    Attributes:
      tiles: [count, span, span], by column and then by row.
      spans: how many have been read. The other tiles count as 0.
    """

    tiles: Array
    spans: Any

    @classmethod
    def empty(cls, n: int, span: int, dtype: Any) -> "Triangle":
        return cls(jnp.zeros((_tiles(n // span), span, span), dtype), 0)

    def with_room(self, n: int) -> "Triangle":
        """A copy that can hold n rows."""
        more = _tiles(n // self.tiles.shape[1]) - len(self.tiles)
        return Triangle(jnp.pad(self.tiles, ((0, more), (0, 0), (0, 0))), self.spans)

    def times(self, left: Array, transposed: bool = False) -> Array:
        """`left` Z, or `left` Zᵀ, in the precision of `left`, [rows, n]."""
        parts = einops.rearrange(left, "t (s i) -> s t i", i=self.tiles.shape[1])
        columns, rows = map(jnp.asarray, np.tril_indices(len(parts)))
        source, target = (columns, rows) if transposed else (rows, columns)

        def add(index: Any, total: Array) -> Array:
            tile = self.tiles[index].astype(left.dtype)
            product = matmul(parts[source[index]], tile.T if transposed else tile)
            at = target[index]
            return jax.lax.dynamic_update_index_in_dim(
                total, total[at] + product, at, 0
            )

        if len(parts) == 1:
            total = add(0, jnp.zeros_like(parts)) * (self.spans > 0)
        else:
            total = jax.lax.fori_loop(0, _tiles(self.spans), add, jnp.zeros_like(parts))
        return einops.rearrange(total, "s t i -> t (s i)")

    def with_column(self, column: Array) -> "Triangle":
        """With one more span's places, [n, span], down to that span's own rows."""
        parts = einops.rearrange(column, "(s i) j -> s i j", i=column.shape[1])
        if len(parts) == 1:
            return Triangle(parts, 1)

        def write(row: Any, tiles: Array) -> Array:
            at = _tiles(self.spans) + row
            return jax.lax.dynamic_update_index_in_dim(tiles, parts[row], at, 0)

        return Triangle(
            jax.lax.fori_loop(0, self.spans + 1, write, self.tiles), self.spans + 1
        )

    def dense(self, n: int) -> Array:
        return self.times(jnp.eye(n, dtype=self.tiles.dtype))
