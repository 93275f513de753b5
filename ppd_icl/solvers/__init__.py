"""The solvers, and the one that suits a problem, ready for queries."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl import limits, sharding
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.solvers import precision
from ppd_icl.solvers.chunks import map_chunks
from ppd_icl.solvers.exact import Exact
from ppd_icl.solvers.iterative import Folded, Iterative, Trained
from ppd_icl.solvers.mixed import Mixed
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context

# The first that suits the options is taken.
SOLVERS: tuple[type[Solver], ...] = (Exact, Trained, Mixed, Folded, Iterative)


class Prepared:
    """A solver with its rows on the devices, in a precision that suits them."""

    def __init__(self, gps: list[GP], x: NDArray, y: NDArray, options: Options) -> None:
        self.solver = next(kind for kind in SOLVERS if kind.suits(options))()
        self.rows, self.mesh = len(y), sharding.mesh(jax.local_devices())
        amplification = max(precision.amplification(gp, x, y) for gp in gps)
        self.dtype = options.dtype or precision.choose(options, len(y), amplification)
        self.is_safe = precision.is_safe(self.dtype, amplification, options.tolerance)
        limits.check_memory(len(y), self.dtype.itemsize, self.solver.matrices)
        with jax.enable_x64(self.dtype == np.float64):
            cast = jax.tree.map(
                lambda a: np.asarray(a, self.dtype), (gps, Context(x, y))
            )
            gps, context = sharding.replicate(cast, self.mesh)
            self.solver.prepare(Problem(gps, context, options, self.mesh))

    def answer(
        self, queries: NDArray, advance: Callable[[int], Any] = lambda count: None
    ) -> Solution:
        """In float64, with a column for each GP that has weight."""
        with np.errstate(over="ignore"):
            queries = queries.astype(self.dtype)
        found = map_chunks(self.solver.answer, queries, self.rows, self.mesh, advance)
        mean, variance, error = (a.reshape(len(a), -1).astype(float) for a in found[:3])
        error = np.where(self.is_safe & np.isfinite(error), error, np.inf)
        return found._replace(mean=mean, variance=variance, error=error)
