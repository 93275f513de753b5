"""A transformer that has read its rows, as a function that JAX can transform."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.distributions import Normal
from ppd_icl.kernels import check_rows
from ppd_icl.tasks import Context
from ppd_icl.transformer import checks, forward
from ppd_icl.transformer.cache import Cache
from ppd_icl.transformer.weights import Output, Transformer, moments


def _cache_axes(weights: Transformer) -> Cache:
    """0 for the parts of the cache that each target has its own copy of."""
    fed = checks.fed_by_labels(weights)

    def axis(*names: str) -> int | None:
        return 0 if fed.intersection(names) else None

    channels = {name: axis(name) for name in checks.kept(weights)}
    pooled = {pair: axis(*pair) for pair in checks.pooled(weights)}
    return Cache(channels, pooled, 0 if any(b.until for b in weights.reading) else None)


def _each_target(
    function: Callable[[Context, Any], Any], context: Context, cache: Any, *axes: Any
) -> Any:
    """`vmap` maps only what the labels reach, so the targets share all the rest.

    Args:
      axes: of the cache, and of the result.
    """

    def one(y: Array, cache: Any) -> Any:
        return function(dataclasses.replace(context, y=y), cache)

    return jax.vmap(one, (1, axes[0]), axes[1])(context.y, cache)


@struct.dataclass(eq=False)
class Posterior:
    """What `condition` returns. Call it on queries, for a `Normal`.

    It is a pytree, so it passes through `jit`, `vmap` and `grad` whole.

    Attributes:
      weights: the transformer, in the precision of the rows.
      context: the observed rows.
      cache: the keys and values that reading the rows left for all queries.
    """

    weights: Transformer
    context: Context
    cache: Cache

    @jax.jit
    def __call__(self, queries: Array) -> Normal:
        """The distribution that the weights read out at each query.

        Args:
          queries: the points to predict at, [q, d].

        Returns:
          The mean and the variance, each [q], or [q, k] for k targets.
        """
        return jax.tree.map(jnp.transpose, moments(self.output(queries)))

    def output(self, queries: Array) -> Output:
        """As `forward` gives it. With labels [n, k], each array starts with k."""
        check_rows(self.context.x, queries)

        def answer(context: Context, cache: Cache) -> Output:
            return forward.answer(self.weights, context, cache, queries)

        if self.context.y.shape[1:] > (1,):
            axes = _cache_axes(self.weights), 0
            return _each_target(answer, self.context, self.cache, *axes)
        found = answer(self.context.first_target(), self.cache)
        return (
            found
            if self.context.y.ndim == 1
            else jax.tree.map(lambda a: a[None], found)
        )

    def counts(self, steps: Array) -> tuple[Array, Array]:
        """Each query's kernel-attention layers and all layers, from its `steps`."""
        n = len(self.context.y)
        rows = self.context.masked(jnp.ones(n, jnp.int32)).sum()
        found = self.weights.counts_after(steps, -(-rows // (self.weights.span or n)))
        return found[0] + 0 * steps, found[1] + 0 * steps


@jax.jit
def extend(
    weights: Transformer, context: Context, earlier: Cache | None, first_row: Any
) -> Posterior:
    """`condition`, given the cache that these weights made of the first rows."""
    context = context.cleaned(several=True)
    weights = checks.checked(weights, context.x.dtype)

    def read(context: Context, earlier: Cache | None) -> Cache:
        return forward.read(weights, context, earlier, first_row)

    if context.y.shape[1:] > (1,):
        axes = _cache_axes(weights)
        cache = _each_target(read, context, earlier, earlier and axes, axes)
    else:
        cache = read(context.first_target(), earlier)
    return Posterior(weights, context, cache)


def without_pattern(tree: Any) -> Any:
    """Posteriors that work out the rows' scores at each call, and hold n² less."""

    def is_cache(part: Any) -> bool:
        return isinstance(part, Cache)

    def lighter(part: Any) -> Any:
        return dataclasses.replace(part, pattern=None) if is_cache(part) else part

    return jax.tree.map(lighter, tree, is_leaf=is_cache)


def condition(weights: Transformer, context: Context) -> Posterior:
    """Reads the rows once, and returns a function from queries to their distribution.

    Both steps work under `jit`, `vmap` and `grad`, in the queries, the rows and the
    weights. Reverse mode cannot pass a block that stops by itself.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each. Its labels are [n], or [n, k]
        for k targets, which share all the work that does not read a label.
    """
    return extend(weights, context, None, 0)
