"""Reports a constant step that must diverge, however few layers would show it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl.constructions import conjugate_gradient
from ppd_icl.errors import DivergenceError
from ppd_icl.kernels import GP
from ppd_icl.predictor.plain.methods import Job, Method
from ppd_icl.support import sharding
from ppd_icl.tasks import Context
from ppd_icl.transformer.layer import Shared
from ppd_icl.transformer.posterior import condition


@jax.jit
def _top_eigenvalue(gp: GP, x: Array, v: Array) -> Array:
    """A's top eigenvalue by power iteration, from below, so no good step is refused."""
    factors = condition(conjugate_gradient(gp, 3), Context(x, v)).cache.pattern
    pattern = Shared(factors or ())

    def times(_: int, v: Array) -> Array:
        return pattern.attend(v / jnp.linalg.norm(v))

    top = jnp.linalg.norm(jax.lax.fori_loop(0, 50, times, v[None]))
    return gp.amplitude**2 * top + gp.noise**2


def check_step(method: Method, job: Job, x: NDArray) -> None:
    """Refuses a method's given step, if it must diverge on a query's rows x."""
    largest = 1.0  # Of D⁻¹A.
    if not method.keywords.get("normalize", True):
        start = np.random.default_rng(0).random(len(x))
        with sharding.working(job.dtype, job.mesh):
            largest = float(_top_eigenvalue(*job.place((job.gp, x, start))))
    step = method.keywords["step"]
    if (excess := step * largest / method.construction.stable_step) >= 1:
        raise DivergenceError(
            f"the construction diverges: the step is {excess:.3g} times the admissible "
            "one for these data; use a smaller step, or leave it out"
        )
