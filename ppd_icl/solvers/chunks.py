"""Any number of queries through one compiled function, in bounded memory."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl import sharding
from ppd_icl.transformer.shared import SLOTS

# Up to this many rows a chunk's memory is small, and so is worth spending: more
# queries wait to refill the slots, and a second chunk runs beside the first, since
# the work between two matmuls is too short to be split over cores.
FEW_ROWS = 2048


def chunk_size(queries: int, is_light: bool) -> int:
    """Queries on a device at a time. Each size is one more compilation."""
    if queries <= 32:
        return 1 if queries == 1 else 32
    return 4 * SLOTS if is_light and queries > 8 * SLOTS else SLOTS


def map_chunks(
    function: Callable[[Any], Any],
    queries: NDArray,
    mesh: Mesh,
    advance: Callable[[int], Any] = lambda count: None,
    is_light: bool = True,
    gather: Callable[[NDArray], Any] = lambda chunk: chunk,
) -> Any:
    """`function` on each chunk, in the queries' precision, split over the mesh.

    Args:
      advance: is told how many more queries are done.
      is_light: a chunk takes little memory.
      gather: runs on the host, and gives what `function` takes.
    """
    size = mesh.size * chunk_size(-(-len(queries) // mesh.size), is_light)
    chunks = np.split(queries, range(size, len(queries), size))

    def run(chunk: NDArray) -> Any:
        padded = np.pad(chunk, ((0, size - len(chunk)), (0, 0)), "edge")
        with sharding.working(chunk.dtype, mesh):
            return jax.device_get(function(sharding.scatter(gather(padded), mesh)))

    if len(chunks) == 1:  # A thread takes longer to start than one query to answer.
        result = jax.tree.map(lambda a: a[: len(queries)], run(queries))
        advance(len(queries))
        return result
    # On several devices, two programs that start in different orders could deadlock.
    threads = 2 if is_light and mesh.size == 1 else 1
    pool, results = concurrent.futures.ThreadPoolExecutor(threads), []
    try:
        for chunk, result in zip(chunks, pool.map(run, chunks), strict=True):
            results.append(result)
            advance(len(chunk))
    finally:
        pool.shutdown(cancel_futures=True)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(queries)], *results)
