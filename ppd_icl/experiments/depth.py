"""The layers that each solver needs to be within 1% of the exact GP, against n."""

import bisect
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from ppd_icl.errors import PPDWarning
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.gp import exact, neighbors, priors
from ppd_icl.kernels import GP
from ppd_icl.plots.canvas import panels
from ppd_icl.predictor.model import NEIGHBORS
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


class Contender(NamedTuple):
    """How its depth is measured, the bound on its errors, and what a step costs."""

    construction: Callable[[GP, int], Transformer]
    measure: Callable
    errors: Callable
    cost: str
    rows: float = np.inf


SOLVERS = {
    "Richardson": Contender(
        richardson,
        _richardson,
        _richardson_errors,
        "5 numbers a token\n2n² operations a layer and query",
    ),
    "conjugate gradients": Contender(
        conjugate_gradient,
        _conjugate_gradient,
        bounds.conjugate_gradient_errors,
        "9 numbers a token\n2n² for 3 layers and a query",
    ),
    "Newton–Schulz, one span": Contender(
        newton_schulz,
        _newton_schulz,
        bounds.newton_schulz_errors,
        "4n + 4 numbers a token\n6n³ for 2 layers, once; then 2n² a query",
    ),
}
SOLVERS |= {
    f"{name}, {NEIGHBORS} neighbours": SOLVERS[name]._replace(
        measure=functools.partial(_on_neighbors, SOLVERS[name].measure),
        cost=f"as above, with n = {NEIGHBORS}\nto within 1% of the GP of those rows",
        rows=NEIGHBORS,
    )
    for name in ("Richardson", "conjugate gradients")
}
DEFAULT = "the default: Newton–Schulz in spans"
_DEFAULT_COST = "4n + 4 numbers a token\nabout ⅔n³ once; then n² a query"


def _bound(errors: Callable, gp: GP, n: int) -> int:
    """For any placing of the rows, and labels of the prior's size."""
    spectrum = bounds.worst_spectrum(n, gp.amplitude, gp.noise)

    def suffices(depth: int) -> bool:
        mean, variance = errors(depth, spectrum, gp.amplitude**2, n**0.5)
        return max(mean / gp.noise, variance / gp.noise**2) <= TOLERANCE

    high = next(2**power for power in itertools.count(2) if suffices(2**power))
    return bisect.bisect_left(range(high), True, 3, key=suffices)


def _layers(solver: Contender, gp: GP, depth: int) -> int:
    """All steps have as many layers, and a schedule of 10⁵ is slow to write down."""
    three, four = (solver.construction(gp, each).num_layers for each in (3, 4))
    return three + (depth - 3) * (four - three)


def _by_default(gp: GP, task: Task) -> tuple[int, int]:
    """Both counts for the estimator, which is not told when it is close enough."""
    known = {k: getattr(gp, k).tolist() for k in ("lengthscale", "amplitude", "noise")}
    model = PPDRegressor(prior_mean=0, **known).fit(task.context.x, task.context.y)
    found = model.predict_distribution(task.queries)
    return found.depth.max(), found.layers.max()


def needed(sizes: Sequence[int], contexts: int) -> pd.DataFrame:
    """When the last of 8 queries is first within 1%, as a mean over contexts.

    `depth` counts the layers with kernel attention. The other columns count all.
    """
    rows, sample = [], jax.jit(TASKS.sample, static_argnums=(1, 2))

    def row(name: str, n: int, counts: list[tuple[int, int]], bound: float) -> tuple:
        table = pd.DataFrame(counts)
        return name, n, *table.mean(), table[1].sem(), bound

    for n in sizes:
        with sharding.float64_on_host():
            gp = TASKS.typical_gp()
            keys = jax.random.split(priors.stream(n, priors.EVALUATION), contexts)
            tasks = [sample(key, n, 8) for key in keys]
            for name, solver in SOLVERS.items():
                depths = [int(solver.measure(gp, task)) for task in tasks]
                counts = [(depth, _layers(solver, gp, depth)) for depth in depths]
                bound = _bound(solver.errors, gp, int(min(n, solver.rows)))
                rows.append(row(name, n, counts, _layers(solver, gp, bound)))
        gp, tasks = jax.tree.map(np.asarray, (gp, tasks))
        with warnings.catch_warnings(action="ignore", category=PPDWarning):
            rows.append(row(DEFAULT, n, [_by_default(gp, t) for t in tasks], np.nan))
    columns = ["solver", "n", "depth", "layers", "stderr", "bound"]
    return pd.DataFrame(rows, columns=columns)


def draw(table: pd.DataFrame) -> Figure:
    figure, [[ax]] = panels(size=(11, 5.6))
    costs = {name: each.cost for name, each in SOLVERS.items()}
    for index, (name, rows) in enumerate(table.groupby("solver", sort=False)):
        colour, label = f"C{index}", f"{name}\n{costs.get(str(name), _DEFAULT_COST)}"
        ax.plot(rows.n, rows.layers, "o-", color=colour, label=label)
        ax.errorbar(rows.n, rows.layers, 2 * rows.stderr, color=colour, fmt="none")
        ax.plot(rows.n, rows.bound, "--", color=colour)
    ax.plot([], [], "k-", label="measured, ± 2 s.e.")
    ax.plot([], [], "k--", label="bound, for any rows")
    ax.set(xscale="log", yscale="log", xlabel="rows n", ylabel="layers of all kinds")
    ax.set_xticks(np.unique(table.n), map(str, np.unique(table.n)))
    ax.set_xticks([], minor=True)
    ax.set_title("Layers to be within 1% of the exact GP: RBF prior, d = 8, untrained")
    figure.legend(loc="outside right center", labelspacing=1.0)
    return figure
