"""What answers queries. The labels are [n, k], and all is in standard units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppd_icl.bounds import MomentErrors
from ppd_icl.distributions import Normal
from ppd_icl.support.arrays import Array
from ppd_icl.tasks import Context

# From rows to a `Solver`, or to any function from queries to a `Normal`. A wrapper that
# keeps one needs a pytree, such as `Partial(ppd_icl.condition, weights)`.
Condition = Callable[[Context], Any]


class Solution(NamedTuple):
    """The moments of f, [q, k], or [q, k, settings] from a mixture.

    Attributes:
      errors: bounds on their distance from the exact GP's, rounding included.
      depth, layers: kernel-attention layers used, and all layers, [q].
      factors: if asked for, U and V such that the covariance of f is K** − UVᵀ.
      settled: where the posterior is approximated, and has no bounds: that converged.
      log_probabilities: of a label, [q, C], from a network that has bins of its own.
    """

    mean: Array
    variance: Array
    errors: MomentErrors
    depth: Array
    layers: Array
    factors: tuple[Array, Array] | None = None
    settled: Array = None
    log_probabilities: Array | None = None


class Solver:
    """A pytree that has read its rows. As with a `Posterior`, call it on queries.

    `PPDRegressor` takes a subclass as its `construction`, if that has a class method
    `condition(gp, accuracy, context)` which returns an instance.

    Attributes:
      floor: about the worst relative error that no depth removes.
    """

    floor: Array

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        """The moments of f at queries [q, d]. No query may change another's answer."""
        raise NotImplementedError

    @jax.jit
    def __call__(self, queries: Array) -> Any:
        """f at each query. The compiler drops the work on its bounds."""
        return Normal(*self.solve(queries)[:2])


def solve(posterior: Any, queries: Array, joint: bool = False) -> Solution:
    """A solver's solution; or any other posterior's, with no bounds."""
    if isinstance(posterior, Solver):
        return posterior.solve(queries, joint)
    f, zero = posterior(queries), jnp.zeros(len(queries), jnp.int32)
    unknown = jnp.full_like(f.mean, jnp.inf)
    return Solution(f.mean, f.variance, MomentErrors(unknown, unknown), zero, zero)
