"""Any number of queries through a compiled function, in chunks of a few sizes."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from ppd_icl.support import sharding
from ppd_icl.transformer.forward import SLOTS

_Result = TypeVar("_Result")

# Is told how many more steps of a long job are done, as a progress bar's `update` is.
Advance = Callable[[int], object]


def unwatched(count: int) -> None:
    """The `Advance` of a job that nobody watches."""


def chunk_size(queries: int, largest: int) -> int:
    """How many queries a device takes at a time. Each size is one more compilation."""
    if queries <= 32:
        return 1 if queries == 1 else 32
    return largest if queries > 2 * largest else max(largest // 8, SLOTS)


def one_device() -> Mesh:
    """A mesh of one device that has float64."""
    return sharding.mesh([sharding.local(np.float64).devices.flat[0]])


def run(
    function: Callable[..., _Result],
    queries: tuple[Any, ...],
    rows: int,
    mesh: Mesh | None = None,
    prepare: Callable[..., tuple[Any, ...]] = lambda *chunk: chunk,
    advance: Advance = unwatched,
    is_light: bool = True,
    is_batched: bool = False,
) -> _Result:
    """`function(*queries)` as NumPy arrays, worked out a chunk at a time.

    Args:
      function: answers each query apart from the others.
      queries: pytrees of NumPy arrays, [q, ...]. The first array sets the precision.
      rows: how many each query attends to, which sets the size of a chunk.
      mesh: the devices that share each chunk. By default `one_device()`.
      prepare: runs on the host, and turns a chunk into the function's arguments. It is
        where a tree finds each query's neighbours.
      advance: is told how many more queries are done.
      is_light: a chunk takes little memory, so it may be large, and two run at once.
      is_batched: the function calls LAPACK on a batch, so it runs `sharding.alone`.
    """
    mesh, first = mesh or one_device(), jax.tree.leaves(queries)[0]
    count, largest = len(first), sharding.chunk(mesh, rows) if is_light else SLOTS
    size = mesh.size * chunk_size(-(-count // mesh.size), largest)
    call = functools.partial(sharding.alone, function) if is_batched else function

    def answer(start: int) -> _Result:
        index = np.minimum(np.arange(start, start + size), count - 1)
        with sharding.working(first.dtype, mesh):
            inputs = prepare(*jax.tree.map(lambda a: a[index], queries))
            inputs = sharding.scatter(inputs, mesh) if mesh.size > 1 else inputs
            found = jax.device_get(call(*inputs))
        return jax.tree.map(lambda a: a[: count - start], found)

    if count <= size:  # A thread takes longer to start than one query to answer.
        found = answer(0)
        advance(count)
        return found
    # On several devices, two programs that start in different orders could deadlock.
    threads = 2 if is_light and mesh.size == 1 else 1
    pool, results = concurrent.futures.ThreadPoolExecutor(threads), []
    starts = range(0, count, size)
    try:
        for start, found in zip(starts, pool.map(answer, starts), strict=True):
            results.append(found)
            advance(min(size, count - start))
    finally:
        pool.shutdown(cancel_futures=True)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)
