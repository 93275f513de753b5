"""`compile`: from a `Transformer` to a Llama, and the limits on its size."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.stock import accuracy, bin_head, card, matrices, translation
from ppd_icl.stock.compiled import Compiled
from ppd_icl.stock.llama import Llama
from ppd_icl.support import sharding
from ppd_icl.transformer import checks
from ppd_icl.transformer.trace import trace
from ppd_icl.transformer.weights import Transformer

MAX_ROWS, MAX_WIDE_ROWS, MAX_FEATURES, MAX_LAYERS = 2048, 256, 64, 512
MAX_PARAMETERS = 2**29

# Shares of the amplitude. Linear attention on wide channels loses float32's digits
# like 1/σ⁴, and is off by 1% in TV on 64 crowded rows at the second.
LEAST_NOISE, LEAST_WIDE_NOISE = 0.02, 0.1

# So far above all else in the stream that it alone sets the norm.
_ANCHOR = 2.0**40

# Sizes are found on tasks that are this many times as spread out as the prior's.
_SPREADS = 0.25, 1.0, 4.0, 0.0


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
    # Two layers a step, with four matrices between four wide slots and six heads.
    _check_size(is_wide * depth * 2 * 4 * 4 * 6 * rows**2)
    least = LEAST_WIDE_NOISE if is_wide else LEAST_NOISE
    require(
        gp.noise >= 0.999 * least * gp.amplitude,
        f"a noise of {gp.noise:g} is too low for these weights in float32; use at "
        f"least {least * gp.amplitude:g}, which is {least} of the amplitude",
    )


def default_edges(gp: GP, count: int = 256) -> NDArray:
    limit = stats.norm.ppf(0.999) * np.hypot(gp.amplitude, gp.noise)
    return np.linspace(-limit, limit, count + 1)


@jax.jit(static_argnames="rows")
def _sizes(weights: Transformer, gp: GP, rows: int, spread: Any) -> dict[str, Array]:
    task = accuracy.task(gp, rows, 0, spread, 0.0)
    history = trace(weights, task.context, task.queries[:2])
    squares = {k: (z**2).reshape(*z.shape[:3], -1).sum(3) for k, z in history.items()}
    return {name: square.max((1, 2)) ** 0.5 for name, square in squares.items()}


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
    compiled, errors = accuracy.measured(compiled, weights, gp)
    text = card.write(compiled, errors, program, plan.places)
    return dataclasses.replace(compiled, card=text)
