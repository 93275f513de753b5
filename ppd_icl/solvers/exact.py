"""The closed form: the only solver whose answers come from a factorisation."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppd_icl.certify import rounding
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.tasks import Context


@struct.dataclass(eq=False)
class Exact(Solver):
    """`factor` is A's Cholesky factor L, and `whitened` is (L⁻¹y)ᵀ."""

    gp: GP
    context: Context
    factor: Array
    whitened: Array
    rounding: rounding.Rounding
    floor: Array | float

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        rows, zero = self.context.first_target(), jnp.zeros(len(queries), jnp.int32)
        f, v = exact.function_at(self.gp, rows, self.factor, self.whitened, queries)
        mean, variance = jnp.broadcast_arrays(f.mean.T, f.variance[:, None])
        errors = self.rounding.errors(
            self.gp.latent_variance(queries)[:, None], variance
        )
        return Solution(
            mean, variance, errors, zero, zero, (v.T, v.T) if joint else None
        )


def _whitened(gp: GP, accuracy: Accuracy, context: Context, factor: Array) -> Exact:
    context = context.cleaned(several=True)
    whitened = solve_triangular(factor, context.y, lower=True).T
    sizes = rounding.measure(gp, context, jnp.linalg.norm(whitened, axis=1))
    return Exact(gp, context, factor, whitened, sizes, sizes.floor(accuracy.added))


@jax.jit
def condition(gp: GP, accuracy: Accuracy, context: Context) -> Exact:
    return _whitened(
        gp, accuracy, context, exact.factorize(gp, context.first_target())[0]
    )


@jax.jit
def extend(
    gp: GP, accuracy: Accuracy, factor: Array, first: int, stop: int, context: Context
) -> Exact:
    """From the factor of the rows before `first`, by one triangular solve a row."""
    n, place = len(context.y), jnp.arange(len(context.y))

    def with_row(j: Array, factor: Array) -> Array:
        x = context.x[j][None]
        k = jnp.where(place < j, gp.covariance(x, context.x)[0], 0)
        row = solve_triangular(factor, k, lower=True)
        own = jnp.sqrt(gp.variance(x)[0] - jnp.sum(row**2))
        return factor.at[j].set(row.at[j].set(own))

    factor = jnp.eye(n, dtype=factor.dtype).at[: len(factor), : len(factor)].set(factor)
    factor = jax.lax.fori_loop(first, stop, with_row, factor)
    return _whitened(gp, accuracy, context, factor)
