"""Any number of queries through one compiled function, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl import sharding

# Queries on each device at a time. More is no faster, and takes more memory.
CHUNK = 256


def map_chunks(
    function: Callable[[Array], Any],
    queries: NDArray,
    mesh: Mesh,
    advance: Callable[[int], Any] = lambda count: None,
) -> Any:
    """`function` on each chunk, with its queries split over the mesh.

    Args:
      advance: is told how many more queries are done.
    """
    per_device = -(-len(queries) // mesh.size)
    size = mesh.size * (CHUNK if per_device > 32 else 32)
    results = []
    for start in range(0, len(queries), size):
        chunk = queries[start : start + size]
        padded = np.pad(chunk, ((0, size - len(chunk)), (0, 0)), "edge")
        results.append(jax.device_get(function(sharding.scatter(padded, mesh))))
        advance(len(chunk))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(queries)], *results)
