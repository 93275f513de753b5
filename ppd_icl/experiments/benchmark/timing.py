"""How the benchmark measures."""

import concurrent.futures
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppd_icl.kernels import matmul

# The work, the quantity, its value and its unit.
Measurement = tuple[str, str, float, str]


class Timed(NamedTuple):
    """A median of warm runs, what the first run took beyond it, and the answer."""

    seconds: float
    compile_seconds: float
    result: Any


def once(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def interleaved(
    functions: Mapping[str, Callable[[], Any]], repeats: int = 7, rest: float = 0.2
) -> dict[str, Timed]:
    """Takes turns, so that a change in the machine's load falls on all alike.

    Args:
      rest: seconds before each run, for the last library's threads to stop spinning.
    """
    first = {name: once(function) for name, function in functions.items()}
    warm: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            time.sleep(rest)
            warm[name].append(once(function)[0])
    medians = {name: float(np.median(seconds)) for name, seconds in warm.items()}
    return {
        name: Timed(s, max(first[name][0] - s, 0), first[name][1])
        for name, s in medians.items()
    }


MATMUL_FLOPS = 2 * 2048**3


def big_matmul(side: int = 2048) -> Callable[[], Any]:
    """Full-precision float32 work at the device's limit; by default `MATMUL_FLOPS`."""
    a, product = jnp.ones((side, side), jnp.float32), jax.jit(matmul)
    return lambda: product(a, a)


def peak_mib() -> float:
    """The most host memory that this process has held."""
    if sys.platform == "linux":  # getrusage would start from the parent's peak.
        with open("/proc/self/status") as status:
            return (
                next(int(x.split()[1]) for x in status if x.startswith("VmHWM")) / 2**10
            )
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _listed(function: Callable[..., Iterable[Any]], *arguments: Any) -> list[Any]:
    return list(function(*arguments))


def in_fresh_process(
    function: Callable[..., Iterable[Any]], *arguments: Any
) -> list[Any]:
    """All work with JAX goes through this, so the parent never holds the device.

    One process owns an accelerator at a time, and a peak of memory cannot be reset.
    """
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_listed, function, *arguments).result()


def gap(answer: Any, truth: Any) -> float:
    """The worst error of (mean, sd), in sd."""
    return float(np.max(np.abs(np.subtract(answer, truth)) / truth[1]))
