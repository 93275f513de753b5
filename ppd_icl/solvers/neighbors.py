"""Attention to each query's nearest rows: any `condition`, under a mask.

A masked row changes nothing, so only the m rows that are not masked are gathered. The
`condition` is then mapped over the queries, and its cost does not depend on n. Error
bounds are against the GP of those m rows. The search for them is no layer.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.gp import neighbors
from ppd_icl.kernels import GP
from ppd_icl.solvers.solver import Condition, Solution, Solver, solve
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import static

# Neighbourhoods go in batches with about this many entries in their patterns,
# which then stay in the processor's cache.
_ENTRIES = 2**16


@struct.dataclass(eq=False)
class Nearest(Solver):
    inner: Condition
    gp: GP
    context: Context
    count: int = static()
    floor: Array | float = 0.0

    def nearest(self, query: Array) -> Array:
        """The rows that `Search` finds, by the distance to every row, [count]."""
        (here, own), (rows, levels) = (
            neighbors.places(self.gp.kernel, x * self.gp.scales[None])
            for x in (query[None], self.context.x)
        )
        distance = jax.lax.stop_gradient(jnp.sum((rows - here) ** 2, 1))
        is_own = jnp.pad((levels == own).T, ((1, 0), (0, 0)), constant_values=True)
        if self.context.mask is not None:
            is_own &= self.context.mask[None]
        far, found = jax.lax.top_k(
            jnp.where(is_own, -distance[None], -jnp.inf), self.count
        )
        if len(found) == 1:
            return found[0]
        when = neighbors.turns(jnp.indices(found.shape)[1], far > -jnp.inf, jnp)
        first = (
            jnp.full_like(distance, jnp.inf).at[found].min(when.astype(distance.dtype))
        )
        return jax.lax.top_k(-first, self.count)[1]

    def each(self, function: Callable, queries: Array, near: Array | None) -> Any:
        """`function(posterior, queries)` for each query, on its own rows' posterior.

        `near` has each query's rows, [q, count], if a tree has found them faster.
        """

        def one(own: tuple[Array, Array | None]) -> Any:
            places = self.nearest(own[0]) if own[1] is None else own[1]
            posterior = self.inner(self.context.take(places))
            return jax.tree.map(lambda a: a[0], function(posterior, own[0][None]))

        # A power of 2 divides the chunk, which then needs only one program.
        batch = 1 << max((_ENTRIES // self.count**2).bit_length() - 1, 0)
        return jax.lax.map(one, (queries, near), batch_size=min(batch, len(queries)))

    def solve(
        self, queries: Array, joint: bool = False, near: Array | None = None
    ) -> Solution:
        return self.each(solve, queries, near)


def condition(inner: Condition, gp: GP, count: int, context: Context) -> Nearest:
    """Each query conditions on its `count` nearest rows, or on all if fewer."""
    return Nearest(inner, gp, context, min(count, len(context.y)))
