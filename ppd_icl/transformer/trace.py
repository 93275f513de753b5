"""Every token after every layer, pieced together while the forward pass runs."""

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.tasks import Context
from ppd_icl.transformer import checks, forward
from ppd_icl.transformer import weights as w


@jax.jit
def trace(weights: w.Transformer, context: Context, queries: Array) -> dict[str, Array]:
    """Runs the transformer, and keeps every channel after every layer.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].

    Returns:
      For each channel an array [layers + 1, q, n + 1], with the query as the last
      token. A wide channel has one more axis, of length n.
    """
    w.require_fixed_depth(weights)
    context = context.cleaned(queries)
    weights = checks.checked(weights, context.x.dtype)
    q, n, start = len(queries), len(context.y), w.embed(weights.channels, context)
    span, real = min(weights.span or n, n), context.masked(jnp.ones(n)) > 0

    def first(name: str) -> Array:
        """[1, q, n + 1, width]."""
        if name in weights.wide:
            z = jnp.eye(n + 1, n, dtype=context.x.dtype) * (name == "position")
            return jnp.broadcast_to(z, (1, q, n + 1, n))
        sides = zip((side[name] for side in start), (n, 1), strict=True)
        z = jnp.hstack([jnp.broadcast_to(a, (q, count)) for a, count in sides])
        return z[None, ..., None]

    history = {name: [first(name)] for name in weights.channels}

    def after(old: Array, group: str, new: Array, row: int) -> Array:
        """`new` is [layers, lanes, tokens]."""
        stop, new = min(row + span, n), new[..., None]
        if weights.is_cached:  # Its lanes are places, and its queries are tokens.
            new = new.swapaxes(1, 3)
            new = new.swapaxes(1, 2) if group == "query" else new
        if group == "query":
            return old.at[:, :, n:].set(new[..., :n])
        if group == "earlier":
            return old.at[:, :, :row, row:stop].set(new[:, :, :row, : stop - row])
        if new.shape[3] == span < old.shape[3]:  # It holds only the span's own places.
            new = jnp.pad(new, [(0, 0)] * 3 + [(row, n)])
        here, is_real = old[:, :, row:stop], real[None, None, row:stop, None]
        new = jnp.where(is_real, new[:, :, : stop - row, :n], here)
        return old.at[:, :, row:stop].set(new)

    def watch(row: int, block: w.Block, seen: forward.Written) -> None:
        for name, parts in history.items():
            z = jnp.repeat(parts[-1][-1:], block.steps * len(block.layers), 0)
            for group in (group for group in seen if name in seen[group]):
                z = after(z, group, seen[group][name], row)
            parts.append(z)

    cache = forward.read(weights, context, watch=watch)
    forward.answer(weights, context, cache, queries, watch=watch)
    whole = {name: jnp.concatenate(parts) for name, parts in history.items()}
    return {name: z if name in weights.wide else z[..., 0] for name, z in whole.items()}
