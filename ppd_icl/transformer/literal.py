"""The literal evaluator: n + 1 tokens for each query, and dense matrices.

It is the paper's forward pass as written, and the oracle of the shared one.
"""

import einops
import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.kernels import Kernel, matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer import dense
from ppd_icl.transformer import weights as w


def _attend(head: dense.DenseHead, kernel: Kernel, z: Array, real: Array) -> Array:
    """One head's term for the tokens z, [n + 1, D], of which the last is the query."""
    is_query = jnp.arange(len(z)) == len(z) - 1
    in_context = real & ~is_query
    keys = {"context": in_context, "query": is_query, "all": real}[head.keys]
    if head.Q is None:
        scores = jnp.broadcast_to(matmul(head.K, z.T), (len(z), len(z)))
    else:
        scores = kernel(matmul(z, head.Q.T), matmul(z, head.K.T))
    scores = jnp.where(keys[None, :], scores, 0)

    numerator = matmul(z, head.S.T) + matmul(scores, matmul(z, head.V.T))
    mass = matmul(jnp.abs(scores) if head.absolute else scores, matmul(z, head.u))
    denominator = (matmul(z, head.c) + mass + head.unnormalized)[:, None]
    if head.guard is not None:
        watched = jnp.where(in_context[None, :], matmul(head.guard, z.T), 0)
        active = w.is_resolved(*jnp.sum(watched**2, 1)) & (denominator > 0)
        denominator = jnp.where(active, denominator, jnp.inf)
    return (matmul(z, head.Gamma.T) + head.ungated[None]) * (numerator / denominator)


def _state(weights: w.Transformer, z: Array) -> w.State:
    columns = dict(zip(weights.channels, z.T[-len(weights.channels) :], strict=True))
    return w.State(
        {name: column[None, :-1] for name, column in columns.items()},
        {name: column[None, -1:] for name, column in columns.items()},
    )


def _run(
    weights: w.Transformer, context: Context, query: Array
) -> tuple[Array, Array, Array]:
    """The tokens after the last layer and after each, and the steps in a loop."""
    n, d = context.x.shape
    start = w.embed(weights.channels, context)
    columns = [
        jnp.append(jnp.broadcast_to(start.context[name], (1, n)), start.query[name])
        for name in weights.channels
    ]
    z = jnp.column_stack([jnp.vstack([context.x, query]), *columns])
    real = jnp.append(context.masked(jnp.ones(n)) > 0, True)

    def step(z: Array, layers: tuple[w.Layer, ...]) -> tuple[Array, Array]:
        seen = []
        for layer in layers:
            matrices = dense.densify(layer, weights, d)
            terms = [_attend(head, weights.kernel, z, real) for head in matrices.heads]
            z = sum(terms, matmul(z, matrices.R.T))
            seen.append(z)
        return z, jnp.stack(seen)

    def loop(block: w.Block, z: Array) -> tuple[Array, Array]:
        layers = jax.tree.map(lambda weight: weight[0], block.layers)

        def unfinished(carry: tuple[Array, Array]) -> Array:
            assert block.until is not None
            done = block.until(_state(weights, carry[0]), context)[0]
            return ~done & (carry[1] < block.steps)

        return jax.lax.while_loop(
            unfinished, lambda c: (step(c[0], layers)[0], c[1] + 1), (z, jnp.int32(0))
        )

    history, steps = [z[None]], jnp.int32(0)
    for block in weights.blocks:
        if block.until:
            z, steps = loop(block, z)
        else:
            z, seen = jax.lax.scan(step, z, block.layers, block.steps)
            history.append(einops.rearrange(seen, "step layer j c -> (step layer) j c"))
    return z, jnp.concatenate(history), steps


def _run_all(
    weights: w.Transformer, context: Context, queries: Array
) -> tuple[Array, Array, Array]:
    context = context.cleaned(queries)
    weights = w.checked(weights, context.x.dtype)
    return jax.vmap(lambda query: _run(weights, context, query))(queries)


@jax.jit
def forward(weights: w.Transformer, context: Context, queries: Array) -> w.Output:
    """Runs one sequence for each row of `queries`, [q, d]."""
    z, _, steps = _run_all(weights, context, queries)
    names = dense.labels(weights, queries.shape[1])
    readout = {
        name: matmul(z[:, -1], dense.vector(row, names, z.dtype))
        for name, row in weights.readout.items()
    }
    state = jax.vmap(lambda tokens: _state(weights, tokens))(z)
    return w.Output(readout, jax.tree.map(lambda a: a[:, 0], state), steps)


@jax.jit
def trace(weights: w.Transformer, context: Context, queries: Array) -> dict[str, Array]:
    """Each channel before the first layer and after each: [layers + 1, q, n + 1]."""
    w.require_fixed_depth(weights)
    history = _run_all(weights, context, queries)[1][..., queries.shape[1] :]
    channels = einops.rearrange(history, "q layer j c -> c layer q j")
    return dict(zip(weights.channels, channels, strict=True))
