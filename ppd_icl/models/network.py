"""The family of Flax modules, `(context, queries) -> logits [q, bins]` or `Normal`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl.bins import Binned
from ppd_icl.distributions import Normal
from ppd_icl.errors import one_line_for, require
from ppd_icl.models.family import Family, HeadOutput
from ppd_icl.models.settings import Settings, Variables
from ppd_icl.tasks import Context
from ppd_icl.transformer.bin_head import bin_head

_CURE = "give it a pure `__call__(context, queries)` for one task, with no dropout"


def _masked(context: Context, queries: Array) -> Context:
    """A module always gets a mask, and zeros on padding."""
    mask = jnp.ones(len(context.y), bool) if context.mask is None else context.mask
    return dataclasses.replace(context.cleaned(queries), mask=mask)


def _start(module: nn.Module, key: Array, n: int, d: int) -> tuple[Any, Any]:
    x = jnp.zeros((max(n, 2), d))
    with one_line_for("the module", _CURE):
        context = _masked(Context(x[:n], x[:n, 0]), x)
        answer, variables = module.init_with_output(key, context, x[:2])
    state = sorted(set(variables) - {"params", "intermediates"})
    require(not state, f"the module keeps {state}; let it keep only params")
    require("params" in variables, "the module has nothing to train; give it params")
    return answer, dict(nn.unbox(variables["params"]))


@functools.cache
def _answers_normal(module: nn.Module, d: int) -> bool:
    answer = jax.eval_shape(lambda: _start(module, jax.random.key(0), 8, d)[0])
    return isinstance(answer, Normal)


class Network(Family):
    """Flax parameters, and whatever the module does with them."""

    schedule: tuple[int, float] | None = 20_000, 1e-3

    def __init__(self, architecture: Settings) -> None:
        with one_line_for("hashing the module", "give its fields tuples, not lists"):
            self.is_normal = _answers_normal(architecture.module, architecture.tasks.d)

    def module(self, model: Variables) -> nn.Module:
        assert model.architecture.module is not None
        return model.architecture.module

    def check(self, architecture: Settings) -> None:
        for name in ("construction", "parameterization", "head", "depth", "width"):
            require(
                getattr(architecture, name) == getattr(type(architecture), name),
                f"a module has its own {name}; leave that out",
            )

    def init(self, model: Variables, key: Array) -> dict[str, Any]:
        return _start(self.module(model), key, 8, model.architecture.tasks.d)[1]

    def apply(
        self, model: Variables, context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        inputs, q = (_masked(context, queries), queries), len(queries)
        with one_line_for("the module", _CURE):
            answer: Any = self.module(model).apply({"params": model.params}, *inputs)
        shapes, count = [a.shape for a in jax.tree.leaves(answer)], len(model.edges) - 1
        is_normal = isinstance(answer, Normal)
        require(
            shapes == ([(q,), (q,)] if is_normal else [(q, count)]),
            f"the module returns the shapes {shapes} for {q} queries and {count} bins; "
            "return logits [q, bins] or a `Normal` of [q], and set bins to match",
        )
        if is_normal:
            return HeadOutput(bin_head(answer, model.edges), answer)
        log_p = nn.log_softmax(answer.astype(queries.dtype))
        return HeadOutput(Binned(model.edges, log_p, jnp.zeros(q)), None)

    def activations(
        self, model: Variables, context: Context, queries: Array
    ) -> list[Array]:
        """What it sows as `tokens`; or else each child's output for the queries."""
        n, q, seen = len(context.y), len(queries), []
        if n == q:  # One more query tells their rows from the context's.
            queries = jnp.vstack([queries, queries[:1]])

        def watch(call: Callable, args: Any, kwargs: Any, where: Any) -> Any:
            out = call(*args, **kwargs)
            if len(where.module.path) == 1 and where.method_name == "__call__":
                seen.append(out)
            return out

        with nn.intercept_methods(watch):
            _, kept = self.module(model).apply(
                {"params": model.params},
                _masked(context, queries),
                queries,
                mutable="intermediates",
            )
        rows = len(queries)
        tokens = [
            z[-rows:][:q]
            for z in kept.get("intermediates", {}).get("tokens", seen)
            if getattr(z, "ndim", 0) == 2 and len(z) in (rows, n + rows)
        ]
        require(
            tokens,
            "the module shows no query tokens; after each layer, call "
            '`self.sow("intermediates", "tokens", z)` with z of [q, width]',
        )
        return tokens


@functools.partial(jax.jit, static_argnames="n")
def _with_and_without_padding(model: Variables, n: int) -> list[Array]:
    task = model.architecture.tasks.sample(jax.random.key(0), n, 2, jnp.int32(n // 2))
    real = task.context.take(slice(n // 2))
    answer = functools.partial(Network(model.architecture).apply, model, remat=False)
    return [answer(c, task.queries).binned.probabilities for c in (task.context, real)]


def require_masked(model: Variables, n: int) -> None:
    """A module that took padding for data would train, and be silently wrong."""
    with jax.default_matmul_precision("highest"):
        padded, plain = jax.device_get(_with_and_without_padding(model, n))
    require(
        not np.abs(padded - plain).sum(-1).max() > 1e-3,
        "the module's answer changes with the padding; leave out the rows where "
        "`context.mask` is False, or give n_min and n_max the same value",
    )
