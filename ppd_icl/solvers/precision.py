"""When rounding can be ignored beside the tolerance."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike, NDArray

from ppd_icl import kernels, limits
from ppd_icl.kernels import GP
from ppd_icl.options import Options

# Up to this many rows float64 costs nothing that can be noticed.
SMALL = 256


@jax.jit
def _largest_degree(gp: GP, x: Array) -> Array:
    def degree(row: Array) -> Array:
        return jnp.abs(gp.covariance(row[None], x)).sum()

    return jax.lax.map(degree, x, batch_size=256).max()


def amplification(gp: GP, x: NDArray, y: NDArray) -> float:
    """Roughly the error of an answer, in sd, for each unit of machine epsilon.

    Its main term is max_j s_j / σ², which bounds A's condition number. The others
    are the rounding of the features and of the labels.
    """
    with jax.enable_x64(len(y) <= SMALL):
        condition = float(_largest_degree(gp, x)) / gp.noise**2
    radius = np.linalg.norm(x / gp.lengthscale, axis=1).max()
    if x.shape[1] > kernels.EXACT_FEATURES:
        condition *= max(1, radius**2 / 4)
    return max(condition, 10 * max(radius * gp.amplitude, np.abs(y).max()) / gp.noise)


def is_safe(dtype: DTypeLike, amplification: float, tolerance: float) -> bool:
    """Whether rounding takes at most a tenth of the tolerance, and of 1% of an sd."""
    return bool(np.finfo(dtype).eps * amplification <= min(tolerance, 0.01) / 10)  # type: ignore[arg-type]


def choose(options: Options, n: int, amplification: float) -> np.dtype:
    """float32 where it is safe and saves time."""
    construction = options.construction
    if construction.folds and not options.exact:  # P is rounded before it meets k.
        amplification *= 10
    single = (
        n > SMALL
        and is_safe(np.float32, amplification, options.tolerance)
        and (options.depth or limits.MAX_DEPTH) <= construction.float32_depth
    )
    return np.dtype(np.float32 if single else np.float64)
