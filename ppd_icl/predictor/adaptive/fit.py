"""The fit: the members, their pool, the spread, and the heads' weights, in that order.

`fit` is a pure function of its arguments. Python picks the blocks of rows and solves
the small problems of `stacking`; all work of n³ is in a few compiled programs. It needs
JAX to be in float64.
"""

import dataclasses

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.predictor import runner
from ppd_icl.predictor.adaptive import (
    candidates,
    ensemble,
    heads,
    priors,
    shifts,
    spread,
    stacking,
)
from ppd_icl.predictor.adaptive.candidates import Candidate, Parts
from ppd_icl.predictor.adaptive.encoder import Rows
from ppd_icl.predictor.adaptive.ensemble import Ensemble, Params
from ppd_icl.predictor.adaptive.evidence import Problem
from ppd_icl.predictor.adaptive.members import Member, Moments
from ppd_icl.predictor.adaptive.search import search
from ppd_icl.predictor.adaptive.settings import EXTRA, Setting
from ppd_icl.predictor.adaptive.shifts import Shifts
from ppd_icl.predictor.adaptive.warp import bend_ends

# A row whose squared residual exceeds this many variances gets the rest as more noise.
_OUTLYING = 3.0


def _pool(
    parts: Parts, rows: Rows, fitted: dict[str, Candidate], excess: NDArray
) -> tuple[Params, dict[str, Member]]:
    """The parameters up to the pool, and the members that have read the rows."""
    settings = {name: own.setting for name, own in fitted.items()}
    told = ensemble.labelled(fitted[parts.members[0]].setting, rows, excess)
    kept, members, left_out = candidates.kept(rows), {}, {}
    for name, own in fitted.items():
        members[name], left_out[name] = own.read(rows, told, parts.neighbors)
    pool = _weights(fitted, told.y[kept, 0], left_out)
    factor = sum(pool[name] * own.optimism for name, own in fitted.items())
    summary, factor = ensemble.pooled(pool, left_out), factor**parts.averaging
    params = Params(
        settings, pool, factor, excess, kept, summary, neighbors=parts.neighbors
    )
    return params, members


def _weights(
    fitted: dict[str, Candidate], t: NDArray, moments: dict[str, Moments]
) -> dict[str, NDArray]:
    """The members' weights that miss the labels t by least."""
    misses = [(t - moments[k].means[:, 0]) * own.optimism for k, own in fitted.items()]
    return dict(zip(fitted, stacking.pool(np.array(misses)), strict=True))


def _shifts(params: Params, rows: Rows, fitted: dict[str, Candidate]) -> Shifts | None:
    """The pool and the variance for each kind of novel query."""
    first = next(iter(params.members.values()))
    told = ensemble.labelled(first, rows, params.excess)

    def shift(study: shifts.Study) -> shifts.Shift:
        t = told.y[study.rows, 0]
        pool = _weights(fitted, t, study.held_out)
        usual, held = (
            ensemble.pooled(params.pool, each) for each in (study.usual, study.held_out)
        )
        loss = np.mean((t - held.mean) ** 2) / np.mean((t - usual.mean) ** 2)
        held = ensemble.pooled(pool, study.held_out)
        widening = shifts.widening(t - held.mean, held.sd**2, study.distances)
        return shifts.Shift(shifts.strength(loss), pool, *widening)

    return shifts.fit(rows, params.members, dict.fromkeys(fitted, told), shift)


def _spread(parts: Parts, params: Params, rows: Rows, seed: int) -> Setting:
    """The members' fit once more, on the size of their residuals."""
    space, prior = priors.of_spread(spread.KIND, rows, parts.draws(rows) > 1)
    setting = Setting(
        spread.KIND,
        space.values(prior.centre),
        np.zeros((len(rows.is_read), EXTRA)),
        space.is_code,
    )
    x = setting.columns(rows.views[params.kept], spread.columns(params.left_out))
    y = spread.labels(ensemble.residuals(params, rows))[0]
    problem = Problem(x, 0 * x, y[:, None], 0 * y, rows.scale.typical, False)
    found = search(problem, space, prior, parts.draws(rows), seed)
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
    n, t = len(rows.views), rows.scale.unit(rows.labels.y)
    bends = bend_ends(t) if parts.transform else (0.0, 0.0)
    labels = Problem(None, None, t[:, None], 0 * t, rows.scale.typical, True)
    fitted = candidates.fit(parts, rows, labels, bends, seed, advance)
    params, members = _pool(parts, rows, fitted, np.zeros(n))
    is_whole = n == len(params.kept) and not parts.neighbors
    if parts.discount and parts.draws(rows) == 1 and is_whole:
        excess = (ensemble.residuals(params, rows) ** 2 - _OUTLYING).clip(0)
        del members  # Each holds a matrix over all pairs of rows.
        params, members = _pool(parts, rows, fitted, excess)
    params = dataclasses.replace(params, shifts=_shifts(params, rows, fitted))
    if parts.spread:
        params = dataclasses.replace(params, spread=_spread(parts, params, rows, seed))
    advance(1)
    return _stack(parts, ensemble.assemble(params, rows, members), rows)
