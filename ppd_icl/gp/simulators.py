"""Priors that draw whole tasks: `(key, n, q) -> Task`, or `(key) -> Task`."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl.errors import InputError, one_line_for, require
from ppd_icl.kernels import GP
from ppd_icl.tasks import Context, Task

Simulator = Callable[..., Task]

_FORMS = "write it as (key, n, q) -> Task, (key) -> Task or (key, d) -> GP"


def _takes(prior: Callable, count: int) -> bool:
    with contextlib.suppress(TypeError):
        return bool(inspect.signature(prior).bind(*range(count)))
    return False


def _shapes(draw: Callable[[Array], Any]) -> Any:
    cure = "write it in JAX, with `jax.random`, or wrap it in `jax.pure_callback`"
    with one_line_for("the prior", cure):
        return jax.eval_shape(lambda: draw(jax.random.key(0)))


@functools.cache
def draws_tasks(prior: Callable, d: int) -> bool:
    """Otherwise it draws a GP."""
    return not (_takes(prior, 2) and isinstance(_shapes(lambda k: prior(k, d)), GP))


def _checked(task: Any) -> Task:
    if not (isinstance(task, Task) and isinstance(task.context, Context)):
        raise InputError(f"the prior returns a {type(task).__name__}; {_FORMS}")
    rows = task.context
    x, y, queries, targets = shapes = [
        jnp.shape(a) for a in (rows.x, rows.y, task.queries, task.targets)
    ]
    require(
        len(x) == len(queries) == 2
        and x[1] == queries[1]
        and (y, targets) == (x[:1], queries[:1]),
        f"the prior's x, y, queries and targets have the shapes {shapes}; give "
        "[n, d], [n], [q, d] and [q]",
    )
    return task


def _call(prior: Simulator, key: Array, n: int, q: int) -> Task:
    require(_takes(prior, 1) or _takes(prior, 3), f"cannot call the prior; {_FORMS}")
    return _checked(prior(key, n, q) if _takes(prior, 3) else prior(key))


@functools.cache
def outline(prior: Simulator) -> Task:
    """The shapes of one task."""
    return _shapes(lambda key: _call(prior, key, 32, 16))


def fixed_rows(prior: Simulator) -> int | None:
    return None if _takes(prior, 3) else outline(prior).context.y.shape[0]


def sample(prior: Simulator, key: Array, size: int, q: int, n: Array | None) -> Task:
    """As `TaskDistribution.sample`. A truth holds for all rows, so a cut drops it."""
    task = _call(prior, key, size, q)
    rows = len(task.context.y)
    require(
        rows >= size,
        f"the prior draws {rows} rows, and {size} are needed; use a smaller n, or "
        "write it as (key, n, q) -> Task",
    )
    context = task.context.take(slice(size))
    mask = context.mask
    if n is not None:
        mask = (jnp.arange(size) < n) & (True if mask is None else mask)
    x, y = (jnp.asarray(a, float) for a in (context.x, context.y))
    queries, targets = (jnp.asarray(a[:q], float) for a in (task.queries, task.targets))
    truth = task.truth if rows == size and n is None else None
    truth = jax.tree.map(
        lambda a: jnp.broadcast_to(a, a.shape or len(task.targets))[:q],
        jax.tree.map(jnp.asarray, truth),
    )
    return Task(Context(x, y, mask, context.extra).cleaned(), queries, targets, truth)


def survey(prior: Simulator, n: int, count: int) -> Task:
    """Many tasks, on the host."""
    draw = jax.vmap(lambda key: sample(prior, key, n, 16, None))
    with jax.core.eval_context():
        tasks = jax.device_get(
            jax.jit(draw)(jax.random.split(jax.random.key(0), count))
        )
    require(
        all(np.isfinite(a).all() for a in jax.tree.leaves(tasks)),
        "the prior draws numbers that are not finite; check its logs, roots and ratios",
    )
    return tasks
