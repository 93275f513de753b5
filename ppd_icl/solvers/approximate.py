"""Weights that say whether they have settled, and have no bound on their errors."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.bounds import MomentErrors
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import posterior
from ppd_icl.transformer.weights import Transformer


@struct.dataclass(eq=False)
class Approximate(Solver):
    """Its floor is 0, or NaN if the sites left the finite numbers."""

    posterior: posterior.Posterior
    floor: Array | float

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        read, state, steps = self.posterior.output(queries)
        unknown = jnp.full_like(read["mean"].T, jnp.inf)
        return Solution(
            read["mean"].T,
            read["variance"].T,
            MomentErrors(unknown, unknown),
            *self.posterior.counts(steps[0]),
            (state.query["w"][0],) * 2 if joint else None,
            read["unsettled"][0] < 0.5,
        )

    @jax.jit
    def hyperparameters(self) -> tuple[Array, Array, Array]:
        """The lengthscales, the amplitude and the noise, from layers that find them."""
        read, state, _ = self.posterior.output(self.posterior.context.x[:1])
        found = state.query["lengthscale"], read["amplitude"], read["noise"]
        return jax.tree.map(lambda a: a[0, 0], found)


@jax.jit
def condition(weights: Transformer, context: Context) -> Approximate:
    read = posterior.condition(weights, context)
    is_finite = jnp.stack([jnp.isfinite(a).all() for a in jax.tree.leaves(read.cache)])
    return Approximate(read, jnp.where(is_finite.all(), 0, jnp.nan))
