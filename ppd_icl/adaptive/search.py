"""A member's hyperparameters: their mode under the prior, and draws around it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl.adaptive import kinds
from ppd_icl.adaptive.kinds import Columns, Kind
from ppd_icl.adaptive.warp import Warp, bend_ends
from ppd_icl.fit import hamiltonian, maximize
from ppd_icl.fit.newton import Descent
from ppd_icl.fit.objectives import Shrunk, Warped
from ppd_icl.kernels import GP
from ppd_icl.support import sharding
from ppd_icl.tasks import Context

DRAWS = 16

# Hyperparameters are drawn on fewer rows than the first, or than the second for each.
FEW_ROWS, _ROWS_EACH = 300, 6

# The most rows whose joint likelihood is worked out. Of more it is that of a sample.
JOINT_ROWS, SAMPLE = 1536, 768

# Nats. A descent stops when a step would gain less.
_TOLERANCE = 0.05

# The sd between one feature's log lengthscale and the others': its usual size, the sd
# of its log, and the values that are tried.
_SPREAD, _SPREAD_DOUBT, _SPREADS = 0.8, 0.6, np.geomspace(0.15, 3.5, 12)

# From that sd to θ's mean and precision.
Prior = Callable[[float], tuple[NDArray, NDArray]]


class Parts(NamedTuple):
    """What a study may leave out: `members` stands for their transforms too."""

    averaging: bool = True
    members: bool = True


class Found(NamedTuple):
    """A member's hyperparameters.

    Attributes:
      values: by name, each with a first axis over the draws. The mode is one draw.
      factor: on its scales. Rows that are left out still helped to set the values, and
        so are missed by less than new ones, by about a nat for each value in all.
    """

    values: dict[str, NDArray]
    factor: float


def _warped(gp: GP, rows: Context) -> tuple[Array, Array]:
    warp = Warp.of(gp.kernel.values["bend"][0], rows)  # type: ignore[attr-defined]
    return warp(rows.y), warp.log_slope(rows.y)


def _likeliest_spread(prior: Prior, spread: float, found: Descent) -> float:
    """By each one's evidence, for a likelihood that is normal in θ near this mode."""
    centre, precision = prior(spread)
    offset = found.theta - centre
    slope = found.local.gradient - precision @ offset
    sizes, axes = np.linalg.eigh(found.local.curvature - precision)
    curvature = axes * sizes.clip(0) @ axes.T

    def misfit(spread: float) -> float:
        precision = prior(spread)[1]
        both, g = curvature + precision, slope + precision @ offset
        least = offset @ precision @ offset - g @ np.linalg.solve(both, g)
        volume = np.linalg.slogdet(both)[1] - np.linalg.slogdet(precision)[1]
        return least + volume + (np.log(spread / _SPREAD) / _SPREAD_DOUBT) ** 2

    return min(_SPREADS, key=misfit)


def _mode(
    search: maximize.Search, prior: Prior, rows: Context, starts: list, spread: float
) -> tuple[Descent, float]:
    """And the lengthscales' spread, which is set in turn with it."""
    inner = jax.device_put(Warped(maximize.padded(rows), _warped))
    for left in reversed(range(3)):
        found = search.race(Shrunk(inner, *prior(spread)), starts, _TOLERANCE)[0]
        better = _likeliest_spread(prior, spread, found)
        if not left or abs(np.log(better / spread)) < 0.4:
            break
        starts, spread = [found.theta], better
    return found, spread


def _draws(
    search: maximize.Search, objective: Shrunk, mode: Descent, seed: int
) -> NDArray:
    """They share the mode's transform, so that their moments can be pooled."""
    moves = np.array([name != "bend" for name, _ in search.space.names])
    block, root = np.ix_(moves, moves), np.zeros_like(mode.local.curvature)
    root[block] = np.linalg.inv(np.linalg.cholesky(mode.local.curvature[block])).T
    draw = sharding.quickly_compiled(hamiltonian.draws, "count")
    key = jax.random.key(seed)
    return np.asarray(draw(objective, search.placed, mode.theta, root, key, DRAWS))


def jointly(
    kind: Kind,
    columns: Columns,
    rows: Context,
    seed: int,
    parts: Parts,
    start: maximize.Starter,
) -> Found:
    """For labels that run from 0 to 1."""
    bends = bend_ends(rows.y) if parts.members else (0.0, 0.0)
    space, n = kinds.space_for(kind, columns, bends), len(rows.y)
    prior = functools.cache(functools.partial(kinds.prior, space, kind, columns))
    names = np.array([name for name, _ in space.names])
    *starts, quiet = (
        np.clip(prior(1)[0] - k * (names == name), *space.ends())
        for name, k in (("lengthscale", 0.7), ("lengthscale", 3.2), ("noise", 3))
    )
    if n > JOINT_ROWS:
        rows = maximize.take(rows, np.random.default_rng(0).permutation(n)[:SAMPLE])
    search, spread = start(space), _SPREAD
    if sample := maximize.sample_of(rows):
        found, spread = _mode(search, prior, sample, starts, spread)
        starts = [found.theta]
    # What looks like noise in a sample may be fine structure in all the rows.
    found, spread = _mode(search, prior, rows, [*starts, quiet], spread)
    (centre, precision), thetas = prior(spread), found.theta[None]
    # How many of the values the rows have set, and not the prior.
    held = np.trace(np.linalg.solve(found.local.curvature, precision))
    freedom = max(len(centre) - held, 0) * parts.averaging
    enough = max(FEW_ROWS, min(_ROWS_EACH * columns.parameters, JOINT_ROWS))
    if parts.averaging and n < enough:
        objective = Shrunk(Warped(maximize.padded(rows), _warped), centre, precision)
        thetas = _draws(search, objective, found, seed)
    values = jax.tree.map(lambda *a: np.stack(a), *map(space.values, thetas))
    return Found(values, float(np.exp(freedom / n)))


def on_all_rows(
    found: Found, kind: Kind, columns: Columns, rows: Context, head: int, mesh: Mesh
) -> Found:
    """On from a sample's mode by the chain rule, for labels that are transformed."""
    known = {name: values[0] for name, values in found.values.items()}
    space = kinds.space_for(kind, columns)
    space = dataclasses.replace(space, given=space.given | {"bend": known["bend"]})
    warm = space.start(1, 1, known=known)
    fit = maximize.by_chain_rule(space, rows, head, 0.0, mesh, warm)
    return found._replace(values={k: v[None] for k, v in fit.values.items()})
