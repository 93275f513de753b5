"""Every token after every layer, pieced together while the cache is read."""

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.tasks import Context
from ppd_icl.transformer import weights as w
from ppd_icl.transformer.cached import answer, embedded, empty, read_span
from ppd_icl.transformer.tokens import Channels, full


def trace(weights: w.Transformer, context: Context, queries: Array) -> dict[str, Array]:
    """As `shared.trace`: every layer of every span in turn, and then the queries'."""
    weights, rows, span = embedded(weights, context)
    (q, n), size = (len(queries), len(context.y)), len(rows.x)
    width = {name: size if name in weights.wide else 1 for name in weights.channels}
    on_query = w.embed(weights.channels, context.cleaned(queries)).query
    on_rows = rows.z | {"position": jnp.eye(size, dtype=rows.x.dtype)}
    sides = (on_rows, size), (on_query, q)
    history = [[{k: full(z[k], count, width[k]) for k in width} for z, count in sides]]

    def after(group: w.Group, name: str, old: Array, new: Array) -> Array:
        if group == "query":
            return full(new, q, width[name])
        if group == "earlier":
            return old.at[:start, start : start + span].set(new[:start])
        here = slice(start, start + span)
        if new.shape[1] == span < width[name]:  # It holds only the span's own places.
            new = jnp.zeros((span, size), new.dtype).at[:, here].set(new)
        return old.at[here].set(jnp.where(rows.real[here, None], new, old[here]))

    def watch(group: w.Group, seen: list[Channels]) -> None:
        for step in range(len(jax.tree.leaves(seen)[0])):
            for z in seen:
                sides, side = list(history[-1]), int(group == "query")
                old = sides[side]
                sides[side] = old | {
                    k: after(group, k, old[k], a[step]) for k, a in z.items()
                }
                history.append(sides)

    cache = empty(weights, context)
    for start in range(0, size, span):
        cache = read_span(weights, rows, span, start // span, cache, watch)
    answer(weights, context, cache, queries, watch)

    def stacked(name: str) -> Array:
        on_rows, on_query = (
            jnp.stack([sides[i][name] for sides in history]) for i in (0, 1)
        )
        on_rows = jnp.repeat(on_rows[:, None, :n], q, 1)
        both = jnp.concatenate([on_rows, on_query[:, :, None]], 2)
        return both[..., :n] if name in weights.wide else both[..., 0]

    return {name: stacked(name) for name in weights.channels}
