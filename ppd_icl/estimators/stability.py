"""Reports a constant step that must diverge, however few layers would show it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl.constructions import conjugate_gradient
from ppd_icl.errors import DivergenceError
from ppd_icl.estimators.plans import Plan
from ppd_icl.kernels import GP
from ppd_icl.support import sharding
from ppd_icl.tasks import Context
from ppd_icl.transformer.layer import Shared
from ppd_icl.transformer.posterior import condition


@jax.jit
def _top_eigenvalue(gp: GP, x: Array, v: Array) -> Array:
    """Of A, by power iteration. That stays below it, so no good step is refused."""
    factors = condition(conjugate_gradient(gp, 3), Context(x, v)).cache.pattern
    pattern = Shared(factors or ())

    def times(_: Any, v: Array) -> Array:
        return pattern.attend(v / jnp.linalg.norm(v))

    top = jnp.linalg.norm(jax.lax.fori_loop(0, 50, times, v[None]))
    return gp.amplitude**2 * top + gp.noise**2


def check_step(step: float, plan: Plan, gp: GP, x: NDArray) -> None:
    """x has the rows that a query attends to."""
    largest = 1.0  # Of D⁻¹A.
    if not plan.options.normalize:
        start = np.random.default_rng(0).random(len(x))
        with sharding.working(plan.dtype, plan.mesh):
            largest = float(_top_eigenvalue(*plan.place((gp, x, start))))
    if (excess := step * largest / plan.options.construction.stable_step) >= 1:
        raise DivergenceError(
            f"the construction diverges: the step is {excess:.3g} times the admissible "
            "one for these data; use a smaller step, or leave it out"
        )
