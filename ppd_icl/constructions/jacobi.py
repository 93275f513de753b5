"""Jacobi iteration on Aa = k under the calibrated readout, and its folded form.

    a ← a + D⁻¹(k − Aa),    D = diag(Σ_i |κ_ij| + σ²)

It is the slowest solver for each layer. But all its steps are one linear map, so
t of them are one matrix, a = k P_t, and t doubles in two matrix products.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.constructions import readout
from ppd_icl.constructions.momentum import momentum
from ppd_icl.constructions.record import declare
from ppd_icl.errors import require
from ppd_icl.gp import exact
from ppd_icl.kernels import GP, matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer import shared
from ppd_icl.transformer.weights import Output, Transformer

# A system that needs more is so ill-conditioned that P is lost to rounding.
_MAX_STEPS = 2**34


@declare(calibrated=True, folds=True)
def jacobi(gp: GP, depth: int) -> Transformer:
    """Weights for `depth` − 2 steps."""
    return momentum(gp, depth, step=1.0, beta=0.0)


@jax.jit
def _system(gp: GP, context: Context) -> tuple[Array, Array]:
    """A, and the diagonal of D."""
    a = exact.system(gp, context)
    return a, jnp.abs(a).sum(0)


def converged_steps(gp: GP, context: Context) -> int:
    """A power of two after which only rounding is left, for every query.

    Each step multiplies the error by at most 1 − σ²/max D.
    """
    degree = _system(gp, context)[1]
    steps = -math.log(jnp.finfo(degree.dtype).eps) * float(degree.max() / gp.noise**2)
    require(
        steps <= _MAX_STEPS,
        "the noise is too small beside the amplitude to fold jacobi's layers; use "
        "conjugate_gradient, or the exact GP",
    )
    return 2 ** math.ceil(math.log2(steps))


@jax.jit
def _add_steps(p: Array, more: Array, a: Array) -> Array:
    """P_(s+t) from P_s and P_t: t more steps work on the residual of the first s."""
    return p + more - matmul(matmul(p, a), more)


def fold(gp: GP, context: Context, steps: int) -> Array:
    """P_t, [n, n], for t = `steps`, by the binary digits of t."""
    a, degree = _system(gp, context)
    p = first = jnp.diag(1 / degree)
    for digit in f"{steps:b}"[1:]:
        p = _add_steps(p, p, a)
        if digit == "1":
            p = _add_steps(p, first, a)
    return p


def forward_folded(
    gp: GP,
    folded: Array,
    context: Context,
    queries: Array,
    pattern: tuple[Array, ...] | None = None,
) -> Output:
    """`forward` for `jacobi`, with one product by `fold`'s result for all its steps."""
    weights = readout.without_noise(gp, jacobi(gp, 3))
    first, _, last = weights.blocks
    a = matmul(gp.covariance(queries, context.x), folded)
    return shared.forward(
        dataclasses.replace(weights, blocks=(first, last)),
        dataclasses.replace(context, extra=context.extra | {"a": a}),
        queries,
        pattern,
    )
