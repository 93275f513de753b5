"""Any number of queries through a compiled function, in chunks of a few sizes."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.support import sharding
from ppd_icl.transformer.forward import SLOTS


def chunk_size(queries: int, largest: int) -> int:
    """Queries on a device at a time. Each size is one more compilation."""
    if queries <= 32:
        return 1 if queries == 1 else 32
    return largest if queries > 2 * largest else max(largest // 8, SLOTS)


def map_chunks(
    function: Callable[[Any], Any],
    queries: NDArray,
    mesh: Mesh,
    advance: Callable[[int], Any] = lambda count: None,
    is_light: bool = True,
    rows: int = 1024,
    gather: Callable[[NDArray], Any] = lambda chunk: chunk,
    is_batched: bool = False,
) -> Any:
    """`function` on each chunk, in the queries' precision, split over the mesh.

    Args:
      advance: is told how many more queries are done.
      is_light: a chunk takes little memory.
      rows: that each query attends to.
      gather: runs on the host, and gives what `function` takes.
      is_batched: it calls LAPACK on a batch, so it runs `sharding.alone`.
    """
    each = -(-len(queries) // mesh.size)
    largest = sharding.chunk(mesh, rows) if is_light else SLOTS
    size = mesh.size * chunk_size(each, largest)
    chunks = np.split(queries, range(size, len(queries), size))
    call = functools.partial(sharding.alone, function) if is_batched else function

    def run(chunk: NDArray) -> Any:
        padded = np.pad(chunk, ((0, size - len(chunk)), (0, 0)), "edge")
        with sharding.working(chunk.dtype, mesh):
            inputs = gather(padded)
            inputs = sharding.scatter(inputs, mesh) if mesh.size > 1 else inputs
            return jax.device_get(call(inputs))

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


def check_queries(x: Any, width: int, dtype: np.dtype) -> None:
    """Refuses what a `posterior_` of this width and precision cannot take."""
    require(
        dtype <= jax.numpy.result_type(float),
        "this posterior is in float64; call it under `with jax.enable_x64(True)`",
    )
    require(
        not hasattr(x, "columns") and np.shape(x)[1:] == (width,),
        f"the posterior takes an array [queries, {width}], with the features as "
        "`X_train_` has them; use predict_distribution for a DataFrame",
    )


def one_device() -> Mesh:
    """The mesh on which the model works: one device that has float64."""
    return sharding.mesh([sharding.local(np.float64).devices.flat[0]])


def map_rows(function: Callable[..., Any], arguments: tuple, rows: int) -> Any:
    """`function(*arguments)` in float64, in chunks along the first axis of each array.

    Args:
      rows: that each query attends to.
    """
    count = len(jax.tree.leaves(arguments)[0])

    def gather(places: NDArray) -> tuple:
        return jax.tree.map(lambda a: a[places[:, 0].astype(int)], arguments)

    places = np.arange(count, dtype=float)[:, None]
    return map_chunks(
        lambda chunk: function(*chunk), places, one_device(), rows=rows, gather=gather
    )
