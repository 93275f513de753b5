"""Laplace's method: a normal at the posterior's mode. It is only a baseline."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg, optimize

from ppd_icl.distributions import Normal
from ppd_icl.gp import exact, oracle
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.tasks import Context


@functools.partial(jax.jit, static_argnums=0)
def _derivatives(
    likelihood: Likelihood, gp: GP, context: Context, root: Array, white: Array
) -> tuple[Array, Array, Array]:
    log_p = oracle.log_posterior(likelihood, gp, context, root)
    return -log_p(white), -jax.grad(log_p)(white), -jax.hessian(log_p)(white)


def posterior(
    likelihood: Likelihood, gp: GP, context: Context, queries: Array
) -> Normal:
    """The moments of f at each query. Use float64.

    A trust region finds the mode, since the log posterior need not be concave.
    """
    context = context.cleaned(queries)
    root, cross, variance = jax.device_get(jax.jit(exact.latent)(gp, context, queries))

    def at(white: np.ndarray) -> Any:
        return jax.device_get(_derivatives(likelihood, gp, context, root, white))

    mode = optimize.minimize(
        lambda white: at(white)[:2],
        np.zeros(len(root)),
        method="trust-exact",
        jac=True,
        hess=lambda white: at(white)[2],
    ).x
    spread = np.sum(cross.T * linalg.solve(at(mode)[2], cross.T, assume_a="pos"), 0)
    return Normal(jnp.asarray(cross @ mode), jnp.asarray(variance + spread))
