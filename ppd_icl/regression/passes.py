"""The compiled programs that answer one chunk of queries, and bound their errors."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl import constructions, sharding
from ppd_icl.constructions import certificate
from ppd_icl.constructions.jacobi import forward_folded
from ppd_icl.distributions import Normal
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.models import model as models
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Output, Transformer

MAX_DEPTH = 4096


class Answers(NamedTuple):
    """For each query. `error` bounds both moments' relative errors, or is inf."""

    mean: Any
    variance: Any
    error: Any
    depth: Any
    layers: Any

    @property
    def diverged(self) -> NDArray:
        """Not finite, or with no positive variance."""
        sound = (
            np.isfinite(self.mean) & np.isfinite(self.variance) & (self.variance > 0)
        )
        return ~sound


closed_form = jax.jit(exact.condition)


@jax.jit
def prepare(gp: GP, context: Context, target: certificate.Target) -> tuple:
    """The pattern, the context with the certificate's b, and the steps that b took."""
    pattern = shared.encode(constructions.conjugate_gradient(gp, 3), context)
    return pattern, *certificate.with_dual(
        gp, context, MAX_DEPTH, target.tolerance, pattern
    )


def _certified(
    output: Output, target: certificate.Target | None, context: Context
) -> tuple[Normal, Any]:
    error = target and certificate.certify(target, output.state, context)
    return head.moments(output), error


@functools.partial(jax.jit, static_argnames="mesh")
def self_stopping(
    mesh: Mesh,
    gp: GP,
    target: certificate.Target,
    context: Context,
    pattern: tuple,
    queries: Array,
) -> Answers:
    def answer(queries: Array) -> Answers:
        weights = certificate.self_stopping(gp, MAX_DEPTH, target)
        output = shared.forward(weights, context, queries, pattern)
        normal, error = _certified(output, target, context)
        counts = weights.counts_after(output.steps)
        return Answers(normal.mean, normal.variance, error, *counts)

    return sharding.on_each_device(answer, mesh)(queries)


@jax.jit
def at_depth(
    weights: Transformer,
    target: certificate.Target | None,
    context: Context,
    pattern: tuple,
    queries: Array,
) -> tuple[Normal, Any]:
    output = shared.forward(weights, context, queries, pattern)
    return _certified(output, target, context)


@jax.jit
def folded(
    gp: GP,
    operator: Array,
    target: certificate.Target,
    context: Context,
    pattern: tuple,
    queries: Array,
) -> tuple[Normal, Array]:
    output = forward_folded(gp, operator, context, queries, pattern)
    return _certified(output, target, context)


@functools.partial(jax.jit, static_argnames="mesh")
def against_reference(
    mesh: Mesh, normal: Normal, gp: GP, target: certificate.Target, *shared_inputs: Any
) -> Array:
    """The bound for weights with no residual: their gap to a certified answer."""
    tighter = target._replace(tolerance=target.tolerance / 4)
    reference = self_stopping(mesh, gp, tighter, *shared_inputs)
    least = (reference.variance - target.offset) / (1 + reference.error)
    gaps = (
        abs(normal.mean - reference.mean) / least**0.5,
        abs(normal.variance - reference.variance) / least,
    )
    return jnp.maximum(*gaps) + reference.error


@jax.jit
def trained(model: models.Model, gp: GP, context: Context, queries: Array) -> Normal:
    """A trained model's answer, on data rescaled to its lengthscale and amplitude."""
    stretch, gain = (
        (model.gp.lengthscale * gp.scales)[None],
        model.gp.amplitude / gp.amplitude,
    )
    rescaled = Context(context.x * stretch, context.y * gain)
    normal = models.predict(model, rescaled, queries * stretch).continuous
    assert normal is not None
    return Normal(normal.mean / gain, normal.variance / gain**2)
