"""The closed form: the only solver that factorises a matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl import limits
from ppd_icl.errors import require
from ppd_icl.gp import exact
from ppd_icl.options import Options
from ppd_icl.solvers.mixed import posterior_weights
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context

_factorize = jax.jit(exact.factorize)


@jax.jit
def _answer(factored: list[Any], context: Context, queries: Array) -> Solution:
    parts = [
        exact.condition(gp.replace(noise=0), context, factor, whitened, queries)
        for gp, factor, whitened in factored
    ]
    f = jax.tree.map(lambda *a: jnp.stack(a, 1), *parts)
    zero = jnp.zeros(len(queries), int)
    return Solution(f.mean, f.variance, zero, zero, zero)


class Exact(Solver):
    matrices: float = 3

    @staticmethod
    def suits(options: Options) -> bool:
        return options.exact

    def prepare(self, problem: Problem) -> None:
        gps, self.context = problem.gps, problem.context
        y = self.context.y
        if len(gps) > 1:
            evidence = [exact.log_marginal_likelihood(gp, self.context) for gp in gps]
            self.weights = posterior_weights(evidence)
            gps = [gps[h] for h in np.flatnonzero(self.weights)]
            limits.check_memory(len(y), y.dtype.itemsize, len(gps) + 2)
        self.factored: list[Any] = [(gp, *_factorize(gp, self.context)) for gp in gps]
        require(
            all(np.isfinite(whitened).all() for *_, whitened in self.factored),
            f"the covariance matrix is singular in {y.dtype}; give a larger noise",
        )

    def answer(self, queries: Array) -> Solution:
        return _answer(self.factored, self.context, queries)
