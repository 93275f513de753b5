"""Every token after every layer, pieced together while the forward pass runs."""

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.errors import require_choice
from ppd_icl.tasks import Context
from ppd_icl.transformer import checks, forward
from ppd_icl.transformer import weights as w


@jax.jit(static_argnames="channels")
def trace(
    weights: w.Transformer,
    context: Context,
    queries: Array,
    channels: tuple[str, ...] | None = None,
) -> dict[str, Array]:
    """Runs the transformer, and keeps every channel after every layer.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].
      channels: a tuple of the names to keep, which saves memory. By default all.

    Returns:
      For each channel an array [layers + 1, q, n + 1], with the query as the last
      token. A wide channel has one more axis, of length n, and so has a per-feature
      channel, of its own length.
    """
    for name in channels or ():
        require_choice("channel", name, weights.channels)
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
        if width := weights.widths(context.x.shape[1]).get(name):
            x = jax.vmap(lambda query: jnp.vstack([context.x, query]))(queries)
            zeros = jnp.zeros((width, q * (n + 1)), x.dtype)
            z = weights.scaled(x.reshape(-1, x.shape[2])).get(name, zeros)
            return z.T.reshape(1, q, n + 1, width)
        sides = zip((side[name] for side in start), (n, 1), strict=True)
        z = jnp.hstack([jnp.broadcast_to(a, (q, count)) for a, count in sides])
        return z[None, ..., None]

    history = {name: [first(name)] for name in channels or weights.channels}

    def after(old: Array, group: str, new: Array, row: int, is_wide: bool) -> Array:
        """`new` is [layers, lanes, tokens]."""
        stop, new, width = min(row + span, n), new[..., None], old.shape[3]
        if weights.is_cached:  # Its lanes are places, and its queries are tokens.
            new = new.swapaxes(1, 3)
            new = new.swapaxes(1, 2) if group == "query" else new
        if group == "query":
            return old.at[:, :, n:].set(new[..., :width])
        if group == "earlier":
            return old.at[:, :, :row, row:stop].set(new[:, :, :row, : stop - row])
        if is_wide and new.shape[3] == span < n:  # Only the span's own places.
            new = jnp.pad(new, [(0, 0)] * 3 + [(row, n)])
        here, is_real = old[:, :, row:stop], real[None, None, row:stop, None]
        new = jnp.where(is_real, new[:, :, : stop - row, :width], here)
        return old.at[:, :, row:stop].set(new)

    def watch(row: int, block: w.Block, seen: forward.Written) -> None:
        for name, parts in history.items():
            z = jnp.repeat(parts[-1][-1:], block.steps * len(block.layers), 0)
            for group in (group for group in seen if name in seen[group]):
                z = after(z, group, seen[group][name], row, name in weights.wide)
            parts.append(z)

    cache = forward.read(weights, context, watch=watch)
    forward.answer(weights, context, cache, queries, watch=watch)
    whole = {name: jnp.concatenate(parts) for name, parts in history.items()}
    return {k: z if k in weights.vectors else z[..., 0] for k, z in whole.items()}
