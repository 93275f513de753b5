"""The literal evaluator: n + 1 tokens for each query, and dense matrices.

It is the paper's forward pass as written, and the oracle of the fast one.
"""

import functools
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import kernels
from ppd_icl.kernels import Kernel, matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer import checks, dense
from ppd_icl.transformer import weights as w


def token_groups(real: Array, start: int, stop: int) -> dict[str, Array]:
    """Which of the n + 1 tokens are in each group, with these rows as the context.

    `self` differs from token to token, and so has a row for each.
    """
    place = jnp.arange(len(real))
    return {
        "all": real,
        "earlier": real & (place < start),
        "context": real & (place >= start) & (place < stop),
        "query": place == len(real) - 1,
        "self": jnp.diag(real),
    }


def _attend(
    head: dense.DenseHead, kernel: Kernel, z: Array, groups: dict[str, Array]
) -> Array:
    """One head's term for the tokens z, [n + 1, D], of which the last is the query."""
    if head.Q is None:
        scores = jnp.broadcast_to(matmul(head.K, z.T), (len(z), len(z)))
    else:
        score = kernels.linear if head.is_dot else head.kernel or kernel
        scores = kernels.gram(score, matmul(z, head.Q.T), matmul(z, head.K.T))
    scores = jnp.where(jnp.atleast_2d(groups[head.keys]), scores, 0)

    numerator = matmul(z, head.S.T) + matmul(scores, matmul(z, head.V.T))
    mass = matmul(jnp.abs(scores) if head.absolute else scores, matmul(z, head.u))
    denominator = (matmul(z, head.c) + mass + head.unnormalized)[:, None]
    if head.guard is not None:
        watched = jnp.where(groups["context"][None, :], matmul(head.guard, z.T), 0)
        active = w.is_resolved(*jnp.sum(watched**2, 1)) & (denominator > 0)
        denominator = jnp.where(active, denominator, jnp.inf)
    if head.root:
        denominator = jnp.sqrt(denominator)
    return (matmul(z, head.Gamma.T) + head.ungated[None]) * (numerator / denominator)


def apply_layer(
    layer: dense.DenseLayer, kernel: Kernel, z: Array, groups: dict[str, Array]
) -> Array:
    """The tokens z, [n + 1, D], after one layer."""
    terms = [_attend(head, kernel, z, groups) for head in layer.heads]
    z = sum(terms, matmul(z, layer.R.T))
    if sub := layer.feed_forward:
        added = jax.vmap(sub.function, (None, 0))(sub.params, matmul(z, sub.Read.T))
        z += matmul(added.astype(z.dtype), sub.Write.T)
    return z


def _channels(weights: w.Transformer, z: Array, d: int) -> dict[str, Array]:
    """Tokens [..., n + 1, D] as channels [..., n + 1], or [..., n + 1, width]."""
    picks = dense.selectors(weights, d, z.shape[-2] - 1)
    parts = {name: z[..., pick.argmax(1)] for name, pick in picks.items()}
    return {k: a if k in weights.vectors else a[..., 0] for k, a in parts.items()}


def _state(weights: w.Transformer, z: Array, d: int) -> w.State:
    columns = _channels(weights, z, d)
    return w.State(
        {name: column[None, :-1] for name, column in columns.items()},
        {name: column[-1].reshape(1, -1) for name, column in columns.items()},
    )


def _embed(weights: w.Transformer, context: Context, query: Array) -> Array:
    (n, d), start = context.x.shape, w.embed(weights.channels, context)
    x = jnp.vstack([context.x, query])

    def columns(name: str) -> Array:
        if name in weights.wide:
            return jnp.eye(n + 1, n, dtype=context.x.dtype) * (name == "position")
        if width := weights.widths(d).get(name):
            return weights.scaled(x).get(name, jnp.zeros((width, n + 1), x.dtype)).T
        return jnp.append(
            jnp.broadcast_to(start.context[name], (1, n)), start.query[name]
        )

    return jnp.column_stack([x, *map(columns, weights.channels)])


def _run(
    weights: w.Transformer, context: Context, query: Array
) -> tuple[Array, Array, Array]:
    """The tokens after the last layer and after each, and the steps in a loop."""
    (n, d), z = context.x.shape, _embed(weights, context, query)
    real = jnp.append(context.masked(jnp.ones(n)) > 0, True)

    def step(
        on: str, groups: dict[str, Array], z: Array, layers: Any
    ) -> tuple[Array, Array]:
        seen = []
        for layer in layers:
            matrices = dense.densify(layer, weights, d, n)
            new = apply_layer(matrices, weights.kernel, z, groups)
            z = jnp.where(groups[on][:, None], new, z)
            seen.append(z)
        return z, jnp.stack(seen)

    def loop(block: w.Block, step: Callable, z: Array) -> tuple[Array, Array]:
        layers = jax.tree.map(lambda weight: weight[0], block.layers)

        def unfinished(carry: tuple[Array, Array]) -> Array:
            assert block.until is not None
            done = block.until(_state(weights, carry[0], d), context)[0]
            return ~done & (carry[1] < block.steps)

        return jax.lax.while_loop(
            unfinished, lambda c: (step(c[0], layers)[0], c[1] + 1), (z, jnp.int32(0))
        )

    history, steps = [z[None]], jnp.int32(0)
    turns = [(block, rows) for rows in weights.spans(n) for block in weights.reading]
    for block, rows in turns + [(block, (0, n)) for block in weights.answering]:
        advance = functools.partial(step, block.on, token_groups(real, *rows))
        if block.until:
            z, steps = loop(block, advance, z)
        else:
            z, seen = jax.lax.scan(advance, z, block.layers, block.steps)
            history.append(einops.rearrange(seen, "step layer j c -> (step layer) j c"))
    return z, jnp.concatenate(history), steps


def _run_all(
    weights: w.Transformer, context: Context, queries: Array
) -> tuple[Array, Array, Array]:
    context = context.cleaned(queries)
    weights = checks.checked(weights, context.x.dtype)
    return jax.vmap(lambda query: _run(weights, context, query))(queries)


@jax.jit
def forward(weights: w.Transformer, context: Context, queries: Array) -> w.Output:
    """`ppd_icl.forward`, done slowly: n + 1 tokens a query, and dense matrices.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].

    Returns:
      `readout`, a dictionary of arrays [q], with the last `state`. Pass it to
      `moments`.
    """
    z, _, steps = _run_all(weights, context, queries)
    n, d = context.x.shape
    picks = dense.selectors(weights, d, n)
    readout = {
        name: matmul(z[:, -1], dense.vector(row, picks, z.dtype))
        for name, row in weights.readout.items()
    }
    state = jax.vmap(lambda tokens: _state(weights, tokens, d))(z)
    state = jax.tree.map(lambda a: a[:, 0], state)
    return w.Output(weights.finished(readout), state, steps)


@jax.jit
def trace(weights: w.Transformer, context: Context, queries: Array) -> dict[str, Array]:
    """Each channel before the first layer and after each, as in `ppd_icl.trace`.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].
    """
    w.require_fixed_depth(weights)
    history = _run_all(weights, context, queries)[1]
    return _channels(weights, history.swapaxes(0, 1), queries.shape[1])
