"""Queries that are unlike any row: of a new level, or beyond the last date.

A row that is left out alone still has rows of its own level, and rows on both sides in
time. So whole levels, and whole stretches at the end, are left out instead. With
P = ZZᵀ from a member's cache, such a group G of rows has

    mean = y_G − (P_GG)⁻¹ (Py)_G        covariance = (P_GG)⁻¹

Each such column gets a *shift*: its own pool of the members, and its own variance.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from flax import struct
from numpy.typing import NDArray
from scipy import optimize

from ppd_icl.predictor.adaptive import members
from ppd_icl.predictor.adaptive.encoder import VALUES, Rows
from ppd_icl.predictor.adaptive.members import Labelled, Moments
from ppd_icl.predictor.adaptive.settings import Setting
from ppd_icl.support.arrays import Array, namespace

# Groups are left out of at most this many rows, and of no fewer than so many.
_ROWS, _LEAST_ROWS = 1024, 16

# So many categories are studied, those with the most levels. Fewer levels say nothing.
_CATEGORIES, _LEAST_LEVELS = 8, 3

# Forecasts start after these shares of the rows, and reach this share of their span.
_ORIGINS, _REACH = (0.5, 0.6, 0.7, 0.8, 0.9), 0.2

# At this share of the dates' span, a query is wholly a forecast.
_ONSET = 0.01

# A shift keeps at least this much of the members' variance.
_LEAST_SCALE = 0.7


class Study(NamedTuple):
    """Rows that were left out in groups. A row may be in several.

    Attributes:
      rows: their places in the table, [m].
      distances: 1 for a new level, or the horizon as a share of the dates' span, [m].
      held_out, usual: by member, their moments without the group, and without the row.
    """

    rows: NDArray
    distances: NDArray
    held_out: dict[str, Moments]
    usual: dict[str, Moments]


class Shift(NamedTuple):
    """How to answer the queries that are novel in one column.

    Attributes:
      strength: from 0 to 1, how far the rest replaces the usual answer.
      pool: the members' weights, by name.
      scale, growth: the variance is the members' times `scale`, and the query's
        distance times `growth`.
    """

    strength: Array
    pool: dict[str, Array]
    scale: Array = 1.0
    growth: Array = 0.0


@struct.dataclass(eq=False)
class Shifts:
    """The shifts of s columns, the strongest first.

    Attributes:
      each: a `Shift` whose arrays are [s].
      columns, is_date: each one's place among the tokens' columns, and its kind, [s].
      seen: a category's sorted levels, or the first and the last date, [s, values].
    """

    each: Shift
    columns: Array
    is_date: Array
    seen: Array

    def distances(self, views: Array) -> Array:
        """How novel the tokens [q, 3, columns] are in each of the columns, [q, s]."""
        xp = namespace(self, views)
        x = xp.take(views[:, VALUES], self.columns, 1)
        first, last = self.seen[None, :, 0], self.seen[None, :, -1]
        horizon = xp.maximum(first - x, x - last).clip(0) / (last - first)
        is_new = (x[..., None] != self.seen[None]).all(2)
        return xp.where(self.is_date[None], horizon, is_new)


class Novelty(NamedTuple):
    """What the shifts make of q queries. Its arrays are [q].

    Attributes:
      share: from 0 to 1, how far a query is answered as a novel one.
      pool: the members' weights, by name.
      scale, added: that share's variance is the members' times `scale`, plus `added`.
      horizon: how far a query lies beyond the dates, as a share of their span.
    """

    share: Array
    pool: dict[str, Array]
    scale: Array
    added: Array
    horizon: Array

    def variance(self, usual: Array, pooled: Array) -> Array:
        """The variance, from the usual one and the members' own.

        Even where no row shows a drift, it has doubled one span beyond the dates.
        """
        own = self.scale * pooled + self.added
        return ((1 - self.share) * usual + own) * (1 + self.horizon)


def of_queries(shifts: Shifts | None, views: Array, pool: dict[str, Array]) -> Novelty:
    """The novelty of tokens [q, ways, 3, columns], and the usual pool moved by it."""
    xp, zeros = namespace(shifts, views), 0 * views[:, 0, 0, 0]
    if not shifts:
        return Novelty(
            zeros,
            {k: w + zeros for k, w in pool.items()},
            zeros,
            zeros,
            zeros,
        )
    distances, each = shifts.distances(views[:, 0]), shifts.each
    wanted = each.strength[None] * (distances / _ONSET).clip(0, 1)
    # Each takes its share of what the stronger ones have left.
    left = xp.pad(xp.cumprod(1 - wanted, 1), ((0, 0), (1, 0)), constant_values=1)
    shares, rest = wanted * left[:, :-1], left[:, -1]
    pool = {k: rest * w + (shares * each.pool[k][None]).sum(1) for k, w in pool.items()}
    added = (shares * distances * each.growth[None]).sum(1)
    horizon = (distances * shifts.is_date[None]).sum(1)
    scale = (shares * each.scale[None]).sum(1)
    return Novelty(1 - rest, pool, scale, added, horizon)


def strength(loss: float) -> float:
    """A shift's strength, where its groups have `loss` times the usual loss."""
    return np.clip((np.nan_to_num(loss) - 1.1) / 0.4, 0, 1)


def widening(misses: NDArray, variances: NDArray, distances: NDArray) -> NDArray:
    """The `scale` and the `growth` under which these misses are the likeliest.

    The likelihood is Laplace's, with a normal's E|r|, so that no one miss rules it.
    """
    usual = np.mean(misses**2) / distances.mean()

    def loss(own: NDArray) -> float:
        sds = np.sqrt(own[0] * variances + own[1] * usual * distances)
        return np.mean(np.log(sds) + abs(misses) / (0.8 * sds))

    found = optimize.minimize(loss, [1, 0.1], bounds=[(_LEAST_SCALE, 100), (0, 100)])
    return found.x * [1, usual]


def _groups(x: NDArray, is_date: bool) -> list[tuple[NDArray, NDArray]]:
    """The rows of each group that is left out of a column, and their distances."""
    if not is_date:
        groups = [np.flatnonzero(x == level) for level in np.unique(x)]
        return [(own, np.ones(len(own))) for own in groups]
    origins = np.unique(np.quantile(x, _ORIGINS, method="lower"))
    later = [(np.flatnonzero(x > last), last) for last in origins if last < x.max()]
    return [(own, (x[own] - last) / np.ptp(x)) for own, last in later]


class _Read(NamedTuple):
    """One member on some rows: what it was told, P, Py, and its noise variance."""

    told: Labelled
    precision: NDArray
    dual: NDArray
    noise: float

    def without(self, groups: list[NDArray]) -> Moments:
        """The moments of each group's rows given all other rows, group by group."""

        def one(own: NDArray) -> Moments:
            covariance = np.linalg.inv(self.precision[np.ix_(own, own)])
            variance = np.diag(covariance) - self.told.excess[own] * self.noise
            means = self.told.y[own] - covariance @ self.dual[own]
            return Moments(
                means, variance.clip(self.noise), np.full(len(own), self.noise)
            )

        return jax.tree.map(lambda *a: np.concatenate(a), *map(one, groups))


def _read(
    setting: Setting, rows: Rows, told: Labelled, own: NDArray
) -> tuple[_Read, Moments]:
    """A member on the rows at the places `own`, and their leave-one-out moments."""
    setting = dataclasses.replace(setting, blocks=None)
    told, x = jax.tree.map(lambda a: a[own], told), setting.columns(rows.views[own])
    member, found = members.read(setting, x, rows.doubts[own], told)
    assert found
    precision = member.precision()[: len(own), : len(own)]
    noise = float(setting.gp().noise) ** 2
    return _Read(told, precision, precision @ told.y, noise), found


def fit(
    rows: Rows,
    settings: dict[str, Setting],
    told: dict[str, Labelled],
    shift_of: Callable[[Study], Shift],
) -> Shifts | None:
    """The shifts of a table's dates and categories, or None if it has none.

    Args:
      settings, told: by member, its setting and its targets.
      shift_of: finds the shift that suits the rows of a study.
    """
    levels, n = rows.levels, len(rows.views)
    many = np.argsort(-levels, kind="stable")[:_CATEGORIES]
    columns = [*np.flatnonzero(rows.is_date), *many[levels[many] >= _LEAST_LEVELS]]
    if not columns or n < _LEAST_ROWS:
        return None
    own, found = np.sort(np.random.default_rng(0).permutation(n)[:_ROWS]), []
    read = {name: _read(each, rows, told[name], own) for name, each in settings.items()}
    for column in columns:
        x, is_date = rows.views[:, VALUES, column], rows.is_date[column]
        if len(groups := _groups(x[own], is_date)) < 2 - is_date:
            continue
        index, distances = map(np.concatenate, zip(*groups, strict=True))
        places = [each for each, _ in groups]
        held = {k: v.without(places) for k, (v, _) in read.items()}
        usual = {k: Moments(*(a[index] for a in v)) for k, (_, v) in read.items()}
        is_near = distances <= max(_REACH, distances.min())
        study = Study(own[index], distances, held, usual)
        shift = shift_of(jax.tree.map(lambda a, near=is_near: a[near], study))
        if is_date or shift.strength:
            seen = np.array([x.min(), x.max()]) if is_date else np.unique(x)
            seen = np.pad(seen, (0, max(levels.max(), 2) - len(seen)), "edge")
            found.append(Shifts(shift, column, is_date, seen))
    found.sort(key=lambda one: -one.each.strength)
    return jax.tree.map(lambda *a: np.stack(a), *found) if found else None
