"""`compile`: from a `Transformer` to a Llama, with its error measured."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from ppd_icl import bins, kernels
from ppd_icl.errors import require, warn
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.stock import bin_head, card, matrices, translation
from ppd_icl.stock.compiled import Compiled
from ppd_icl.stock.llama import Llama
from ppd_icl.support import sharding
from ppd_icl.tasks import Context, Task
from ppd_icl.transformer import checks
from ppd_icl.transformer.bin_head import bin_head as binned_by_head
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.trace import trace
from ppd_icl.transformer.weights import Transformer, moments

MAX_ROWS, MAX_WIDE_ROWS, MAX_FEATURES, MAX_LAYERS = 2048, 256, 64, 512
MAX_PARAMETERS = 2**28

# Shares of the amplitude. Linear attention on wide channels loses float32's digits
# like 1/σ⁴, and is off by 2% in TV at the second.
LEAST_NOISE, LEAST_WIDE_NOISE = 0.02, 0.1

# So far above all else in the stream that it alone sets the norm.
_ANCHOR = 2.0**40

# The error is measured on this many tasks, with so many queries in each.
TASKS, QUERIES = 8, 8

# Sizes are found on tasks that are this many times as spread out as the prior's.
_SPREADS = 0.25, 1.0, 4.0


def _check_size(parameters: int) -> None:
    require(
        parameters <= MAX_PARAMETERS,
        f"that takes at least {parameters:,} parameters, and the limit is "
        f"{MAX_PARAMETERS:,}; use fewer rows or a smaller depth",
    )


def check(gp: GP, rows: int, depth: int, is_wide: bool) -> None:
    """What can be refused before any weights are built."""
    for name, value, most in (
        ("rows", rows, MAX_WIDE_ROWS if is_wide else MAX_ROWS),
        ("d", np.size(gp.lengthscale), MAX_FEATURES),
        ("depth", depth, MAX_LAYERS),
    ):
        require(
            1 <= value <= most, f"{name} is {value}; use 1 to {most} with these weights"
        )
    require(
        1e-3 <= gp.amplitude <= 1e3,
        f"the amplitude is {gp.amplitude:g}; rescale the labels to one of 0.001 to "
        "1000",
    )
    # Four matrices in a layer, between three wide slots and six heads.
    _check_size(is_wide * depth * 4 * 3 * 6 * rows**2)
    least = LEAST_WIDE_NOISE if is_wide else LEAST_NOISE
    require(
        gp.noise >= 0.999 * least * gp.amplitude,
        f"a noise of {gp.noise:g} is too low for these weights in float32; use at "
        f"least {least * gp.amplitude:g}, which is {least} of the amplitude",
    )


def default_edges(gp: GP, count: int = 256) -> NDArray:
    limit = stats.norm.ppf(0.999) * np.hypot(gp.amplitude, gp.noise)
    return np.linspace(-limit, limit, count + 1)


def _task(gp: GP, rows: int, seed: Any, spread: Any) -> Task:
    """At a spread of 1, from the paper's prior, in this GP's lengthscales."""
    d, keys = len(gp.lengthscale), jax.random.split(jax.random.key(seed))
    x = jax.random.normal(keys[0], (rows + QUERIES, d)) / d**0.5
    x *= spread * gp.lengthscale[None] / 0.8
    white = Context(x[:rows], jax.random.normal(keys[1], (rows,)))
    factor, _ = exact.factorize(gp, white)
    truth = exact.label_at(gp, white, factor, white.y, x[rows:])
    context = Context(white.x, kernels.matmul(factor, white.y))
    return Task(context, x[rows:], truth.mean, truth)


@jax.jit(static_argnames="rows")
def _sizes(weights: Transformer, gp: GP, rows: int, spread: Any) -> dict[str, Array]:
    task = _task(gp, rows, 0, spread)
    history = trace(weights, task.context, task.queries[:2])
    squares = {k: (z**2).reshape(*z.shape[:3], -1).sum(3) for k, z in history.items()}
    return {name: square.max((1, 2)) ** 0.5 for name, square in squares.items()}


@jax.jit(static_argnames="rows")
def _answers(weights: Transformer, gp: GP, rows: int, edges: Array, seed: Any) -> tuple:
    task = _task(gp, rows, seed, 1.0)
    own = moments(forward(weights, task.context, task.queries))
    both = binned_by_head(own, edges), bins.integrate(task.truth, edges)
    return task, *(binned.probabilities for binned in both)


def _measured(compiled: Compiled, weights: Transformer, gp: GP) -> dict[str, float]:
    """Mean TVs. The Llama runs in float32, and our weights in float64."""
    gaps = []
    for seed in range(1, TASKS + 1):
        with sharding.float64_on_host():
            inputs = weights, gp, compiled.rows, compiled.edges, seed
            task, own, truth = jax.device_get(_answers(*inputs))
        found = compiled.probabilities(task.context.x, task.context.y, task.queries)
        gaps.append([abs(found - other).sum(1).mean() / 2 for other in (own, truth)])
    to_weights, to_truth = np.nan_to_num(gaps, nan=1.0).mean(0).tolist()
    return {"tv_to_weights": to_weights, "tv_to_exact_gp": to_truth}


def compile(
    weights: Transformer, gp: GP, rows: int, edges: ArrayLike | None = None
) -> Compiled:
    """Writes these weights into a Llama's matrices. Nothing is trained.

    Args:
      weights: from a construction, or a model's `weights`, with the RBF kernel.
      gp: the GP that they are for, with a lengthscale for each feature. Tasks from it
        set the range of each number, and measure the error.
      rows: the most rows that the network is to read.
      edges: of the bins, equally wide, [C + 1]. By default 256 bins over 99.8% of the
        prior's labels.
    """
    translation.check(weights)
    check(gp, rows, weights.num_layers, bool(weights.wide))
    gp = jax.tree.map(lambda a: np.asarray(a, float), gp)
    gp = dataclasses.replace(gp, lengthscale=np.atleast_1d(gp.lengthscale))
    d, prior = len(gp.lengthscale), gp.amplitude**2 + gp.noise**2
    require(
        np.size(weights.scales) in (1, d),
        f"the weights take {np.size(weights.scales)} features, and the GP {d}; match "
        "them",
    )
    edges = np.asarray(default_edges(gp) if edges is None else edges, float)
    widths = np.diff(np.ravel(edges))
    require(
        edges.ndim == 1 and len(widths) > 1 and 0 < 0.99 * widths.max() < widths.min(),
        "the edges must rise in equal steps; give at least three, as from np.linspace",
    )
    with sharding.float64_on_host():
        weights = jax.device_get(checks.checked(weights, np.float64))
        each = jax.device_get([_sizes(weights, gp, rows, s) for s in _SPREADS])
    require(
        all(np.isfinite(size).all() for size in each[1].values()),
        f"these weights diverge on {rows} rows; use fewer, a smaller step, or "
        "normalise",
    )
    # Weights that diverge on denser or sparser rows say nothing of the sizes to expect.
    sizes = {
        name: np.max([np.fmin(one[name], 8 * usual.max()) for one in each], 0)
        for name, usual in each[1].items()
    }
    translated = translation.Translation(weights, d, rows, sizes)
    bin_head.add(translated, gp.noise**2, 8 * prior)
    program = translated.program
    plan, places = matrices.plan(program), rows * ("position" in weights.wide)
    given: Any = plan.sizes | {"anchor": _ANCHOR, "places": places}
    module = Llama(**given, bins=len(widths), is_shared=weights.is_cached)
    _check_size(sum(map(math.prod, module.shapes.values())))
    params = {
        name: np.zeros(shape, np.float32) for name, shape in module.shapes.items()
    }
    matrices.fill(program, plan, params, _ANCHOR)
    xi = (edges[1:] + edges[:-1]) / 2
    for power, name in enumerate(bin_head.PSI, 1):
        params["head"][:, plan.places[name]] = xi**power
    own = {k: getattr(gp, k).tolist() for k in ("lengthscale", "amplitude", "noise")}
    compiled = Compiled(module, params, edges, rows, own, {}, "")
    error = _measured(compiled, weights, gp)
    if error["tv_to_weights"] > 0.01:
        # An iteration that is cut short can leave a variance below the noise's.
        depth = "the default depth" if weights.wide else "a greater depth"
        warn(
            f"the compiled network is {error['tv_to_weights']:.2g} in TV from its "
            "weights, since float32 is too coarse for them or their variance leaves "
            f"the prior's range; use a larger noise, fewer rows or {depth}"
        )
    compiled = dataclasses.replace(compiled, error=error)
    text = card.write(compiled, program, plan.places, TASKS, QUERIES)
    return dataclasses.replace(compiled, card=text)
