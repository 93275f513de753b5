"""Blocks of nearby rows, for a table that is too large to read as a whole.

The rows are cut into *cells*, as by a k-d tree. A block is one cell with the rows
nearest to it, so that a query at the cell's edge still has rows on every side. Each
block is read once, and a query attends to the block of the cell that it lies in.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.support.arrays import Array, namespace

# Up to this many rows are read as a whole. A block has one of these sizes.
SIZES = 4096, 3072, 2048, 1024, 512

# A block has at least this many times the rows of its cell.
_OVERLAP = 2

# The most bytes that all caches may take, and a cache's bytes for each pair of rows.
_MEMORY, _BYTES = 2**32, 4.5

# A block answers this many queries at a time.
_SLICE = 32


def size_for(rows: int, members: int) -> int | None:
    """The largest block whose caches fit in memory, or None if none does."""
    most = _MEMORY / (_BYTES * _OVERLAP * rows * members)
    return next((size for size in SIZES if size <= most), None)


def partition(places: NDArray, count: int) -> list[NDArray]:
    """Equal cells of nearby rows, in a random order, by cuts along the widest axis."""

    def cut(rows: NDArray, count: int) -> list[NDArray]:
        if count == 1:
            return [rows]
        own = places[rows]
        rows = rows[np.argsort(own[:, own.var(0).argmax()], kind="stable")]
        first = len(rows) * (count // 2) // count
        return cut(rows[:first], count // 2) + cut(rows[first:], count - count // 2)

    rng = np.random.default_rng(0)
    found = cut(rng.permutation(len(places)), count)
    return [found[i] for i in rng.permutation(count)]


def _distance(box: Array, places: Array) -> Array:
    """The squared distance of places from a box. Its centre breaks ties."""
    xp, (low, centre, high) = namespace(box, places), box[:, None]
    outside = xp.maximum(low - places, places - high).clip(0)
    return xp.sum(outside**2 + 1e-3 * (places - centre) ** 2, 1)


@struct.dataclass(eq=False)
class Blocks:
    """Which rows each block has, and where its cell lies.

    Attributes:
      rows: their places in the table, [blocks, size].
      homes: where each of the table's rows is in its own cell's block, in flat `rows`.
      boxes: each cell's least, mean and greatest coordinates, [blocks, 3, coordinates].
    """

    rows: Array
    homes: Array
    boxes: Array

    @classmethod
    def of(cls, places: NDArray, size: int) -> "Blocks":
        """Blocks of `size` rows, for rows at these places, [n, coordinates]."""
        rows, homes, boxes = [], np.zeros(len(places), np.int32), []
        is_used, count = places.any(0), -(-_OVERLAP * len(places) // size)
        used = places[:, is_used] if is_used.any() else places
        for k, cell in enumerate(partition(used, count)):
            boxes.append(
                np.stack([f(places[cell], 0) for f in (np.min, np.mean, np.max)])
            )
            distance = _distance(boxes[k][:, is_used], places[:, is_used])
            distance[cell] = np.inf
            around = np.argsort(distance, kind="stable")[: size - len(cell)]
            rows.append(np.append(cell, around))
            homes[cell] = k * size + np.arange(len(cell))
        return cls(np.array(rows, np.int32), homes, np.array(boxes))

    def answer(
        self, function: Callable, posteriors: Any, places: Array, queries: Array
    ) -> Any:
        """`function(posterior, queries)`, with each query's own block's posterior.

        Queries are sorted by block into slices, so that each meets only one cache.
        """
        q, count = len(queries), len(self.boxes)
        owners = jax.vmap(_distance, (0, None))(self.boxes, places).argmin(0)
        is_own, width = owners[:, None] == jnp.arange(count)[None], min(q, _SLICE)
        needed = -(-is_own.sum(0) // width)
        ranks = is_own.cumsum(0)[jnp.arange(q), owners] - 1
        slots = (needed.cumsum() - needed)[owners] * width + ranks
        slices = min(q, q // width + count)
        sources = jnp.zeros(slices * width, int).at[slots].set(jnp.arange(q))
        blocks = jnp.full(slices, -1).at[slots // width].set(owners)

        def attend(block: Array, own: Array) -> Any:
            return function(jax.tree.map(lambda a: a[block], posteriors), own)

        def if_used(each: tuple[Array, Array]) -> Any:
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attend, *each))
            return jax.lax.cond(each[0] >= 0, attend, lambda *_: blank, *each)

        found = jax.lax.map(if_used, (blocks, queries[sources.reshape(slices, -1)]))
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[slots], found)
