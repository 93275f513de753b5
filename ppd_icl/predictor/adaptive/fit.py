"""The fit: the members, their pool, the spread, and the heads' weights, in that order.

`fit` is a pure function of its arguments. Python picks the blocks of rows and solves
the small problems of `stacking`; all work of n³ is in a few compiled programs. It needs
JAX to be in float64.
"""

import dataclasses

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.gp.neighbors import others
from ppd_icl.predictor import runner
from ppd_icl.predictor.adaptive import ensemble, heads, priors, spread, stacking
from ppd_icl.predictor.adaptive.encoder import Rows
from ppd_icl.predictor.adaptive.ensemble import Ensemble, Params
from ppd_icl.predictor.adaptive.evidence import Problem
from ppd_icl.predictor.adaptive.members import EXTRA, KINDS, Member, Moments, Setting
from ppd_icl.predictor.adaptive.search import search
from ppd_icl.predictor.adaptive.warp import bend_ends

# Hyperparameters are drawn this many times on up to so many rows. On more rows their
# mode is used.
_DRAWS = {128: 16, 299: 8}

# The most rows that the spread and the heads attend to.
KEPT = 4096

# Projections are learned only with this many rows for each number.
_ROWS_TO_TURN = 10

# A row whose squared residual exceeds this many variances gets the rest as more noise.
_OUTLYING = 3.0


@dataclasses.dataclass(frozen=True)
class Parts:
    """Which parts the model has. A study leaves some out.

    Attributes:
      members: names in `members.KINDS`. The first fits the labels' transform.
      heads: the kinds of `heads.SCORES` that may have a weight.
      transform: the labels get one.
      averaging: on few rows, hyperparameters are drawn, and not held at their mode.
      spread: the sd is scaled by a fit to the residuals.
      discount: outlying rows count for less, unless there are draws or neighbours.
      neighbors: how many nearest rows a member attends to, or None for all.
    """

    members: tuple[str, ...] = tuple(KINDS)
    heads: tuple[str, ...] = tuple(dict.fromkeys(score.kind for score in heads.SCORES))
    transform: bool = True
    averaging: bool = True
    spread: bool = True
    discount: bool = True
    neighbors: int | None = None

    def draws(self, rows: int) -> int:
        """How many sets of hyperparameters a member has on so many rows."""
        counts = (count for most, count in _DRAWS.items() if rows <= most)
        return next(counts, 1) if self.averaging else 1


def _directions(rises: NDArray, views: NDArray) -> NDArray:
    """The axes along which a mean changes most, scaled to an sd of 1 over the rows."""
    sizes, axes = np.linalg.eigh(rises[EXTRA:, EXTRA:])
    axes = (axes * (sizes > 1e-9 * sizes.max()))[:, : -EXTRA - 1 : -1]
    return axes / np.std(views @ axes, 0).clip(1e-9)


def _members(
    parts: Parts, rows: Rows, seed: int, advance: runner.Advance
) -> tuple[dict[str, Setting], NDArray]:
    """Each member's setting, and e^(p/n) for the p values that the rows have set."""
    t, n = rows.scale.unit(rows.labels.y), len(rows.views)
    bends = bend_ends(t) if parts.transform else (0.0, 0.0)
    doubts, numbers = np.pad(rows.doubts, ((0, 0), (EXTRA, 0))), rows.numbers
    settings, freedoms, rises = {}, [], None
    for name in parts.members:
        kind, directions = KINDS[name], np.zeros((len(rows.is_read), EXTRA))
        if rises is not None and n > _ROWS_TO_TURN * numbers:
            directions = _directions(rises, rows.views[:, kind.view])
        space, prior = priors.of_member(kind, rows, directions.any(0).sum(), bends)
        setting = Setting(kind, None, directions, space.is_code)
        x = setting.columns(rows.views, np.zeros((1, EXTRA)))
        problem = Problem(x, doubts, t, rows.scale.typical, True)
        found = search(problem, space, prior, parts.draws(n), seed)
        settings[name] = dataclasses.replace(setting, values=found.values)
        freedoms.append(found.freedom + numbers * directions.any())
        # Later members take the first one's transform, and the round one's slopes.
        bends = found.values.bend[0], found.values.bend[0]
        rises = found.rises if kind.form.is_matern else None
        advance(1)
    return settings, np.exp(np.array(freedoms) / n)


def _by_neighbors(
    member: Member, setting: Setting, rows: Rows, kept: NDArray
) -> Moments:
    """The moments of the kept rows, each as a query among its nearest other rows."""
    assert member.neighbors
    nothing = np.zeros((len(kept), EXTRA))
    x = setting.tokens(rows.views, nothing[:1])
    near = others(x, kept, member.neighbors, setting.gp().kernel)
    found = runner.run(member, (rows.views[kept], nothing, near), member.neighbors)
    bars = rows.doubts[kept] @ np.mean(setting.values.bar[:, EXTRA:] ** 2, 0)
    return found._replace(variance=found.variance + bars)


def _pool(
    parts: Parts,
    rows: Rows,
    settings: dict[str, Setting],
    optimism: NDArray,
    excess: NDArray,
) -> tuple[Params, dict[str, Member]]:
    """The parameters up to the pool, and the members that have read the rows."""
    kept = np.sort(np.random.default_rng(0).permutation(len(excess))[:KEPT])
    members, left_out = {}, {}
    for name, setting in settings.items():
        members[name], found = ensemble.read_member(
            setting, rows, excess, parts.neighbors
        )
        left_out[name] = (
            jax.tree.map(lambda a: a[kept], found)
            if found
            else _by_neighbors(members[name], setting, rows, kept)
        )
    t = ensemble.transformed(setting, rows.scale, rows.labels.y[kept])
    misses = np.array([t - each.means[:, 0] for each in left_out.values()])
    weights = stacking.pool(misses * optimism[:, None])
    pool, factor = dict(zip(settings, weights, strict=True)), weights @ optimism
    summary, factor = ensemble.pooled(pool, left_out), factor**parts.averaging
    params = Params(
        settings, pool, factor, excess, kept, summary, neighbors=parts.neighbors
    )
    return params, members


def _spread(parts: Parts, params: Params, rows: Rows, seed: int) -> Setting:
    """The members' fit once more, on the size of their residuals."""
    space, prior = priors.of_spread(spread.KIND, rows)
    setting = Setting(
        spread.KIND, None, np.zeros((len(rows.is_read), EXTRA)), space.is_code
    )
    x = setting.columns(rows.views[params.kept], spread.columns(params.left_out))
    y = spread.labels(ensemble.residuals(params, rows))[0]
    problem = Problem(x, 0 * x, y, rows.scale.typical, False)
    found = search(problem, space, prior, parts.draws(len(rows.views)), seed)
    return dataclasses.replace(setting, values=found.values)


def _stack(parts: Parts, fitted: Ensemble, rows: Rows) -> Ensemble:
    """The model with its heads' weights, and with the labels' limits."""
    kept = fitted.params.kept
    own, tags = fitted.heads.own(len(kept))
    masses = runner.run(fitted.heads, (own, tags), len(kept))
    labels = jax.tree.map(lambda a: a[kept], rows.labels)
    left_out = stacking.LeftOut(rows.scale, fitted.warp, own, labels)
    weights = stacking.head_weights(left_out, masses, parts.heads)
    limits = stacking.limits(left_out, heads.mix(weights, masses)[0], rows.labels.y)
    params = dataclasses.replace(fitted.params, weights=weights, limits=limits)
    return dataclasses.replace(fitted, params=params)


def fit(
    parts: Parts,
    rows: Rows,
    seed: int,
    advance: runner.Advance = runner.unwatched,
) -> Ensemble:
    """The model of a table, which has read its rows. Its `params` are what was fitted.

    Args:
      parts: the model's parts.
      rows: from an `Encoder`.
      seed: of the draws of hyperparameters.
      advance: is told of each member that is done, and then of the rest.
    """
    settings, optimism = _members(parts, rows, seed, advance)
    params, members = _pool(parts, rows, settings, optimism, np.zeros(len(rows.views)))
    n = len(rows.views)
    if parts.discount and parts.draws(n) == 1 and n <= KEPT and not parts.neighbors:
        excess = (ensemble.residuals(params, rows) ** 2 - _OUTLYING).clip(0)
        del members  # Each holds a matrix over all pairs of rows.
        params, members = _pool(parts, rows, settings, optimism, excess)
    if parts.spread:
        params = dataclasses.replace(params, spread=_spread(parts, params, rows, seed))
    advance(1)
    return _stack(parts, ensemble.assemble(params, rows, members), rows)
