"""Where float32 is worth trying. The solver's `floor` then says whether it is kept."""

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl import limits
from ppd_icl.kernels import GP
from ppd_icl.options import Options

# Up to this many rows float64 costs nothing that can be noticed.
SMALL = 256


@jax.jit
def _largest_degree(gp: GP, x: Array) -> Array:
    return abs(gp.covariance(x, x)).sum(1).max()


def _condition(gp: GP, x: NDArray) -> float:
    """About max_j Σ_i |κ_ij| / σ², which bounds A's condition number; from a sample."""
    sample = x[np.arange(SMALL) * len(x) // SMALL]
    return float(_largest_degree(gp, sample)) * len(x) / SMALL / gp.noise**2


def candidates(gps: list[GP], x: NDArray, options: Options) -> list[np.dtype]:
    if options.dtype is not None:
        return [options.dtype]
    construction = options.construction
    if (
        len(x) <= SMALL
        or options.neighbors
        or (options.depth or limits.MAX_DEPTH) > construction.float32_depth
    ):
        return [np.dtype(np.float64)]
    growth = max(_condition(gp, x) for gp in gps)
    if construction.whitens and not options.exact:  # Measured: the audit's bound.
        growth = growth**0.5 * (gps[0].amplitude / gps[0].noise) ** 2
    single = np.finfo(np.float32).eps * growth <= min(options.tolerance, 0.01) / 10
    return [*map(np.dtype, ["float32", "float64"] if single else ["float64"])]
