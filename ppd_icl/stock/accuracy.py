"""How far a compiled network is from the exact GP, however its rows are spread."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl import bins, kernels
from ppd_icl.errors import InputError, warn
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.stock import translation
from ppd_icl.stock.compiled import RADIUS, Compiled, usual_crowding
from ppd_icl.support import sharding
from ppd_icl.tasks import Context, Task
from ppd_icl.transformer.bin_head import bin_head
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import Transformer, moments

# A mean TV above this gets a warning.
TOLERANCE = 0.02

QUERIES = 8


class TrialRows(NamedTuple):
    """A kind of table that the error is measured on.

    Attributes:
      spread: the features' sd, over that of the paper's prior.
      offset: the distance of their centre from the origin, in lengthscales.
      tables: how many are drawn.
    """

    spread: float
    offset: float = 0.0
    tables: int = 2

    def __str__(self) -> str:
        far = f", {self.offset:g} lengthscales from the origin" * bool(self.offset)
        return f"a spread of {self.spread:g}{far}"


PRIOR = TrialRows(1.0, tables=8)
KINDS = (
    PRIOR,
    *map(TrialRows, (4.0, 2.0, 0.5, 0.2, 0.02, 0.0)),
    TrialRows(0.2, RADIUS - 2.0),
)

# For each kind of table, the mean TVs to the exact GP and to the weights.
Errors = dict[TrialRows, NDArray]


def task(gp: GP, rows: int, seed: Any, spread: Any, offset: Any) -> Task:
    """A table with labels from the GP. `TrialRows` explains the last two."""
    d, keys = len(gp.lengthscale), jax.random.split(jax.random.key(seed))
    x = spread * jax.random.normal(keys[0], (rows + QUERIES, d)) / 0.8 + offset
    x *= gp.lengthscale[None] / d**0.5
    white = Context(x[:rows], jax.random.normal(keys[1], (rows,)))
    factor, _ = exact.factorize(gp, white)
    truth = exact.label_at(gp, white, factor, white.y, x[rows:])
    context = Context(white.x, kernels.matmul(factor, white.y))
    return Task(context, x[rows:], truth.mean, truth)


@jax.jit(static_argnames="rows")
def _answer(weights: Transformer, gp: GP, rows: int, edges: Array, *draw: Any) -> tuple:
    drawn = task(gp, rows, *draw)
    own = moments(forward(weights, drawn.context, drawn.queries))
    both = bins.integrate(drawn.truth, edges), bin_head(own, edges)
    return drawn, *(binned.probabilities for binned in both)


def _answers(kind: TrialRows, *model: Any) -> Iterator[tuple[Task, NDArray, NDArray]]:
    """Each table, with the exact GP's bins and the weights' own, in float64."""
    for seed in range(1, kind.tables + 1):
        with sharding.float64_on_host():
            found = jax.device_get(_answer(*model, seed, kind.spread, kind.offset))
        yield found


def _tv(p: NDArray, q: NDArray) -> float:
    return float(np.nan_to_num(abs(p - q).sum(1).mean() / 2, nan=1.0))


def enough_depth(
    build: Callable[[int], Transformer], gp: GP, rows: int, edges: NDArray, layers: int
) -> int:
    """The first depth of 32, 64, … at which `build`'s weights are near the exact GP.

    The last that is tried is the greatest at which they have at most `layers` layers.
    """

    def is_within(limit: float, weights: Transformer) -> bool:
        translation.check(weights)  # Or minutes could go on what cannot compile.
        for kind in KINDS:
            gaps = (_tv(p, q) for _, p, q in _answers(kind, weights, gp, rows, edges))
            if any(total > limit * kind.tables for total in itertools.accumulate(gaps)):
                return False
        return True

    few, more = build(32).num_layers, build(64).num_layers
    most = 32 + 32 * (layers - few) // max(more - few, 1)
    for depth in [*(2**k for k in range(5, (most - 1).bit_length())), most]:
        # Other tables may be harder than these, so keep a margin while there is room.
        if is_within(TOLERANCE if depth == most else TOLERANCE / 2, build(depth)):
            return depth
    raise InputError(
        f"no depth up to {most} brings these weights within {TOLERANCE} in TV of the "
        "exact GP; use fewer rows or a larger noise, or give a --depth to accept less"
    )


def measured(
    compiled: Compiled, weights: Transformer, gp: GP
) -> tuple[Compiled, Errors]:
    """The network with its `error` and its `crowding` set. It runs in float32."""
    errors: Errors = {}
    for kind in KINDS:
        gaps = []
        for drawn, *others in _answers(
            kind, weights, gp, compiled.rows, compiled.edges
        ):
            found = compiled.probabilities(
                drawn.context.x, drawn.context.y, drawn.queries
            )
            gaps.append([_tv(found, other) for other in others])
        errors[kind] = np.mean(gaps, 0)
    names = "tv_to_exact_gp", "tv_to_weights"
    worst = np.max(list(errors.values()), 0)
    error = dict(zip(names, errors[PRIOR].tolist(), strict=True))
    error |= {f"worst_{k}": v for k, v in zip(names, worst.tolist(), strict=True)}
    _warn_if_far(errors, bool(weights.wide))
    is_lost = any(errors[k][1] > TOLERANCE for k in KINDS if k.spread < 1)
    usual = usual_crowding(compiled.rows, len(gp.lengthscale))
    most = usual if is_lost else compiled.rows
    return dataclasses.replace(compiled, error=error, crowding=most), errors


def worst_kind(errors: Errors) -> TrialRows:
    """The kind of table on which the network is furthest from the exact GP."""
    return max(errors, key=lambda kind: errors[kind][0])


def _warn_if_far(errors: Errors, is_wide: bool) -> None:
    kind = worst_kind(errors)
    if errors[kind][0] > TOLERANCE:
        depth = "the default depth" if is_wide else "a greater depth"
        cure = "use centred features" if kind.offset else f"use fewer rows, {depth}"
        warn(
            f"the compiled network is {errors[kind][0]:.2g} in TV from the exact GP, "
            f"on rows with {kind}; {cure} or a larger noise"
        )
