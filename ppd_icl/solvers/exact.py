"""The closed form: the only solver whose answers come from a factorisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppd_icl import limits
from ppd_icl.constructions import rounding
from ppd_icl.errors import require
from ppd_icl.gp import error_bars, exact
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.solvers import evidence
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context

# Appending more than this share of the rows is slower than factorising again.
_FEW = 0.02


class _Factored(NamedTuple):
    gp: GP
    factor: Array
    whitened: Array
    rounding: rounding.Rounding


def _whiten(gp: GP, context: Context, factor: Array) -> _Factored:
    context = error_bars.scaled(gp, context)[0]
    whitened = solve_triangular(factor, context.y, lower=True)
    sizes = rounding.measure(gp, context, jnp.linalg.norm(whitened))
    return _Factored(gp, factor, whitened, sizes)


@jax.jit
def factorize(gp: GP, context: Context) -> _Factored:
    return _whiten(gp, context, exact.factorize(gp, context)[0])


@jax.jit
def _append(
    gp: GP, context: Context, factor: Array, first: int, stop: int
) -> _Factored:
    """One triangular solve gives each new row of the factor."""
    n, place = len(context.y), jnp.arange(len(context.y))

    def with_row(j: Array, factor: Array) -> Array:
        x = context.x[j][None]
        k = jnp.where(place < j, gp.covariance(x, context.x)[0], 0)
        row = solve_triangular(factor, k, lower=True)
        return factor.at[j].set(
            row.at[j].set(jnp.sqrt(gp.variance(x)[0] - jnp.sum(row**2)))
        )

    factor = jnp.eye(n, dtype=factor.dtype).at[: len(factor), : len(factor)].set(factor)
    return _whiten(gp, context, jax.lax.fori_loop(first, stop, with_row, factor))


@jax.jit(static_argnames="joint")
def answer_from(
    parts: list[_Factored], context: Context, queries: Array, joint: bool
) -> Solution:
    def moments(
        gp: GP, factor: Array, whitened: Array, sizes: rounding.Rounding
    ) -> tuple:
        f, v = exact.function_at(gp, context, factor, whitened, queries)
        errors = sizes.errors(gp.latent_variance(queries), f.variance)
        return f.mean, f.variance, errors, v.T

    each, zero = [moments(*part) for part in parts], jnp.zeros(len(queries), int)
    mean, variance, errors = jax.tree.map(
        lambda *a: jnp.stack(a, 1), *(one[:3] for one in each)
    )
    return Solution(
        mean, variance, errors, zero, zero, (each[0][3],) * 2 if joint else None
    )


class Exact(Solver):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.exact

    @staticmethod
    def room(rows: int, options: Options, earlier: Any) -> tuple[int, float]:
        return Solver.room(rows, options, earlier)[0], 3

    def prepare(self, problem: Problem, earlier: Any) -> None:
        (gps, context), self.rows = problem.placed(), problem.rows
        self.context, is_single = context, len(gps) == 1
        if len(gps) > 1:
            self.shares = evidence.shares(problem)
            gps, matrix = [gps[h] for h in self.shares.kept], len(context.y) ** 2
            limits.check_memory(
                self.rows, (len(gps) + 2) * matrix * problem.dtype.itemsize
            )
        self.parts: list[_Factored]
        if (
            earlier
            and is_single
            and self.rows - earlier.rows <= max(_FEW * self.rows, 8)
        ):
            factor = earlier.parts[0].factor
            self.parts = [_append(gps[0], context, factor, earlier.rows, self.rows)]
        else:
            self.parts = [factorize(gp, context) for gp in gps]
        require(
            all(np.isfinite(part.whitened).all() for part in self.parts),
            f"the covariance is singular in {problem.dtype}; give a larger noise",
        )
        self.floor = max(
            rounding.floor(p.rounding, problem.added(p.gp)) for p in self.parts
        )

    def answer(self, queries: Array, joint: bool) -> Solution:
        return answer_from(self.parts, self.context, queries, joint)
