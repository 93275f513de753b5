"""The same arithmetic with no layers and no weights: what the generality costs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ppd_icl.distributions import Normal
from ppd_icl.kernels import GP, matmul, rbf
from ppd_icl.tasks import Task


@functools.partial(jax.jit, static_argnames="steps")
def conjugate_gradient(
    gp: GP, a: Array, x: Array, y: Array, queries: Array, steps: int
) -> Normal:
    """Textbook CG for each query, given A, with the calibrated readout."""
    k = gp.covariance(queries, x)

    def dot(u: Array, v: Array) -> Array:
        return jnp.sum(u * v, 1, keepdims=True)

    def step(_: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        w, r, p, old = carry
        q = matmul(p, a)
        alpha = jnp.where(old > 1e-30, old / dot(p, q), 0)
        w, r = w + alpha * p, r - alpha * q
        new = dot(r, r)
        return w, r, r + jnp.where(old > 1e-30, new / old, 0) * p, new

    w = jax.lax.fori_loop(0, steps, step, (jnp.zeros_like(k), k, k, dot(k, k)))[0]
    return Normal(
        matmul(w, y), gp.variance(queries) - dot(w, 2 * k - matmul(w, a))[:, 0]
    )


def richardson_params(gp: GP, depth: int) -> dict[str, Array]:
    return {
        "scales": jnp.tile(gp.scales, (depth, 1)),
        "steps": jnp.ones((depth - 1, 6)),
    }


def _richardson_loss(params: dict[str, Array], noise: Any, task: Task) -> Array:
    x, y, queries = task.context.x, task.context.y, task.queries
    k = rbf(queries * params["scales"][:1], x * params["scales"][:1])

    def layer(
        carry: tuple[Array, ...], weights: tuple[Array, Array]
    ) -> tuple[Any, None]:
        (m, u, m_query, u_query), (scales, e) = carry, weights
        inner, cross = (rbf(z * scales[None], x * scales[None]) for z in (x, queries))
        v_m, v_u = e[0] * y[None] - e[1] * m, e[2] * k - e[3] * u
        out = matmul(jnp.vstack([jnp.ones_like(m), v_m, v_u]), inner)
        degree, own = out[:1] + noise**2, cross.sum(1) + noise**2
        return (
            m + (out[1:2] - e[4] * noise**2 * m) / degree,
            u + (out[2:] - e[5] * noise**2 * u) / degree,
            m_query + (jnp.sum(cross * v_m, 1) - e[4] * noise**2 * m_query) / own,
            u_query + (jnp.sum(cross * v_u, 1) - e[5] * noise**2 * u_query) / own,
        ), None

    start = tuple(map(jnp.zeros_like, (y[None], k, k[:, 0], k[:, 0])))
    body = jax.checkpoint(layer, prevent_cse=False) if len(y) > 256 else layer
    *_, mean, reduction = jax.lax.scan(
        body, start, (params["scales"][1:], params["steps"])
    )[0]
    return task.truth.kl(Normal(mean, noise**2 + 1 - reduction)).mean()


OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))


@jax.jit
def richardson_step(
    params: Any, state: Any, noise: Any, batch: Task
) -> tuple[Any, Any, Array]:
    """A training step of the learnable, normalised model."""
    each = jax.vmap(_richardson_loss, (None, None, 0))
    loss, gradient = jax.value_and_grad(lambda p: each(p, noise, batch).mean())(params)
    updates, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(params, updates), state, loss
