"""The depth that each solver needs to be within 1% of the exact GP, against n."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial
from matplotlib.figure import Figure

from ppd_icl import bounds
from ppd_icl.constructions import conjugate_gradient, newton_schulz, richardson
from ppd_icl.distributions import Normal
from ppd_icl.estimators.options import NEIGHBORS
from ppd_icl.gp import exact, neighbors, priors
from ppd_icl.kernels import GP
from ppd_icl.plots.canvas import panels
from ppd_icl.support import sharding
from ppd_icl.tasks import Context, Task
from ppd_icl.transformer import layer
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import State, Transformer, moments

TASKS, TOLERANCE, _DEEPEST = priors.TaskDistribution("rbf", d=8), 0.01, 10**7


def _is_close(found: Normal, truth: Normal) -> Array:
    shift = abs(found.mean - truth.mean) / truth.sd
    ratio = found.variance / truth.variance
    return jnp.maximum(shift, abs(ratio - 1)) <= TOLERANCE


def _steps_until_close(weights: Transformer, read: Callable, task: Task) -> Array:
    """The most steps that any query takes, stopped by comparison with the truth."""

    def one(query: Array, truth: Normal) -> Array:
        def until(state: State, context: Context) -> Array:
            return _is_close(read(state, context), truth)[:, 0]

        first, solver, *rest = weights.blocks
        solver = dataclasses.replace(solver, steps=_DEEPEST, until=Partial(until))
        stopping = dataclasses.replace(weights, blocks=(first, solver, *rest))
        return forward(stopping, task.context, query[None]).steps

    return jax.vmap(one)(task.queries, task.truth).max()


@jax.jit
def _richardson(gp: GP, task: Task) -> Array:
    """Unnormalised, with the best constant step for these rows."""
    spectrum = (
        jnp.linalg.eigvalsh(gp.covariance(task.context.x, task.context.x)) + gp.noise**2
    )
    weights = richardson(gp, 2, 2 / (spectrum[0] + spectrum[-1]), normalize=False)

    def read(state: State, context: Context) -> Normal:
        return Normal(
            *(layer.read(row, state.query) for row in weights.readout.values())
        )

    return 1 + _steps_until_close(weights, read, task)


@jax.jit
def _conjugate_gradient(gp: GP, task: Task) -> Array:
    def read(state: State, context: Context) -> Normal:
        def dot(a: Array, b: Array) -> Array:
            return context.masked(a * b).sum(1, keepdims=True)

        z, prior = state.context, state.query["kernel"] + gp.noise**2
        return Normal(
            dot(z["a"], z["label"]), prior - dot(z["a"], z["kernel"] + z["r"])
        )

    return 2 + _steps_until_close(conjugate_gradient(gp, 3), read, task)


def _newton_schulz(gp: GP, task: Task) -> int:
    def suffices(depth: int) -> bool:
        weights = newton_schulz(gp, depth, rows=len(task.context.y))
        found = moments(forward(weights, task.context, task.queries))
        return bool(_is_close(found, task.truth).all())

    return next(filter(suffices, itertools.count(3)))


def _on_neighbors(measure: Callable, gp: GP, task: Task) -> int:
    """Each query has its own rows, and is compared with the exact GP of those."""
    x, y, queries = jax.device_get((task.context.x, task.context.y, task.queries))

    def one(query: Array, near: Array) -> int:
        context = Context(x[near], y[near])
        truth = exact.posterior(gp, context, query)
        return int(measure(gp, Task(context, query, truth.mean, truth)))

    return max(map(one, queries[:, None], neighbors.Search(x)(queries, NEIGHBORS)))


def _richardson_errors(
    depth: int, spectrum: bounds.Spectrum, *rest: Any
) -> bounds.MomentErrors:
    return bounds.richardson_errors(
        depth, bounds.optimal_step(spectrum), spectrum, *rest
    )


# How its depth is measured, the bound on its errors, and what a step costs.
SOLVERS: dict[str, tuple[Callable, Callable, str]] = {
    "Richardson": (
        _richardson,
        _richardson_errors,
        "5 numbers a token\n2n² operations a layer and query",
    ),
    "conjugate gradients": (
        _conjugate_gradient,
        bounds.conjugate_gradient_errors,
        "9 numbers a token\n2n² operations a layer and query",
    ),
    "Newton–Schulz": (
        _newton_schulz,
        bounds.newton_schulz_errors,
        "4n + 4 numbers a token\n6n³ a layer, once; then 2n² a query",
    ),
}
LOCAL = {
    f"{name}, {NEIGHBORS} neighbours": (
        functools.partial(_on_neighbors, SOLVERS[name][0]),
        SOLVERS[name][1],
        "to within 1% of the GP of those rows\nthe cost does not grow with n",
    )
    for name in ("Richardson", "conjugate gradients")
}
SOLVERS |= LOCAL


def _bound(errors: Callable, gp: GP, n: int) -> int:
    """For any placing of the rows, and labels of the prior's size."""
    spectrum = bounds.worst_spectrum(n, gp.amplitude, gp.noise)

    def suffices(depth: int) -> bool:
        mean, variance = errors(depth, spectrum, gp.amplitude**2, n**0.5)
        return max(mean / gp.noise, variance / gp.noise**2) <= TOLERANCE

    high = next(2**power for power in itertools.count(2) if suffices(2**power))
    return bisect.bisect_left(range(high), True, 3, key=suffices)


def needed(sizes: Sequence[int], contexts: int) -> pd.DataFrame:
    """The depth at which the last of 8 queries is first within 1%, over contexts."""
    rows = []
    with sharding.float64_on_host():
        gp = TASKS.typical_gp()
        for n, (name, (measure, errors, _)) in itertools.product(
            sizes, SOLVERS.items()
        ):
            keys = jax.random.split(priors.stream(n, priors.EVALUATION), contexts)
            tasks = (
                jax.jit(TASKS.sample, static_argnums=(1, 2))(key, n, 8) for key in keys
            )
            depths = pd.Series([int(measure(gp, task)) for task in tasks])
            bound = _bound(errors, gp, min(n, NEIGHBORS) if name in LOCAL else n)
            rows.append((name, n, depths.mean(), depths.sem(), bound))
    return pd.DataFrame(rows, columns=["solver", "n", "depth", "stderr", "bound"])


def draw(table: pd.DataFrame) -> Figure:
    figure, [[ax]] = panels(size=(11, 5.6))
    for index, (name, rows) in enumerate(table.groupby("solver", sort=False)):
        style = {"color": f"C{index}", "label": f"{name}\n{SOLVERS[str(name)][2]}"}
        ax.plot(rows.n, rows.depth, "o-", **style)
        ax.errorbar(
            rows.n, rows.depth, 2 * rows.stderr, color=style["color"], fmt="none"
        )
        ax.plot(rows.n, rows.bound, "--", color=style["color"])
    ax.plot([], [], "k-", label="measured, ± 2 s.e.")
    ax.plot([], [], "k--", label="bound, for any rows")
    ax.set(
        xscale="log", yscale="log", xlabel="rows n", ylabel="kernel-attention layers"
    )
    ax.set_xticks(np.unique(table.n), map(str, np.unique(table.n)))
    ax.set_xticks([], minor=True)
    ax.set_title("Depth to be within 1% of the exact GP: RBF prior, d = 8, untrained")
    figure.legend(loc="outside right center", labelspacing=1.2)
    return figure
