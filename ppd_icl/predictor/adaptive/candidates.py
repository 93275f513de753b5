"""The members of a table, each fitted, and judged on rows that it has not seen."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.gp.neighbors import others
from ppd_icl.predictor import runner
from ppd_icl.predictor.adaptive import heads, members, priors
from ppd_icl.predictor.adaptive.blocks import Blocks
from ppd_icl.predictor.adaptive.encoder import Rows
from ppd_icl.predictor.adaptive.evidence import Problem
from ppd_icl.predictor.adaptive.members import Labelled, Member, Moments
from ppd_icl.predictor.adaptive.priors import Belief
from ppd_icl.predictor.adaptive.search import Found, search
from ppd_icl.predictor.adaptive.settings import EXTRA, KINDS, UNGROUPED, Kind, Setting

# Hyperparameters are drawn this many times on up to so many rows. On more rows their
# mode is used.
_DRAWS = {128: 16, 299: 8}

# The most rows that the members are judged on, and that the spread and heads attend to.
_KEPT = 4096

# Projections are learned only with this many rows for each number.
_ROWS_TO_TURN = 10

# A table is wide if it has more features than this, and fewer rows than this for each.
# Its hyperparameters are then fitted again without each of a few folds.
_WIDE, _ROWS_EACH, FOLDS = 24, 10, 5

# A category with this many levels is one of groups, of which more may come.
_GROUPS = 10


@dataclasses.dataclass(frozen=True)
class Parts:
    """Which parts the model has. A study leaves some out.

    Attributes:
      members: names in `settings.KINDS`. The first fits the labels' transform.
      heads: the kinds of `heads.SCORES` that may have a weight.
      transform: the labels get one.
      averaging: on few rows, hyperparameters are drawn, and not held at their mode.
      spread: the sd is scaled by a fit to the residuals.
      discount: outlying rows count for less, unless there are draws or neighbours.
      neighbors: how many nearest rows a member attends to, or None for all.
      block: how many rows a block has, or None if they are not read in blocks.
    """

    members: tuple[str, ...] = tuple(KINDS)
    heads: tuple[str, ...] = tuple(dict.fromkeys(score.kind for score in heads.SCORES))
    transform: bool = True
    averaging: bool = True
    spread: bool = True
    discount: bool = True
    neighbors: int | None = None
    block: int | None = None

    def names(self, rows: Rows) -> tuple[str, ...]:
        """The members that these rows get."""
        return (*self.members, *[UNGROUPED] * bool(rows.levels.max() >= _GROUPS))

    def draws(self, rows: Rows) -> int:
        """How many sets of hyperparameters a member draws from their posterior."""
        counts = (count for most, count in _DRAWS.items() if len(rows.views) <= most)
        return next(counts, 1) if self.averaging and not _folds(rows) else 1


def kept(rows: Rows) -> NDArray:
    """The places of the rows that the members are judged on."""
    return np.sort(np.random.default_rng(0).permutation(len(rows.views))[:_KEPT])


def _folds(rows: Rows) -> list[NDArray]:
    """The places of each fold's rows if the table is wide, and else no folds."""
    n = len(rows.views)
    if rows.features <= max(_WIDE, n / _ROWS_EACH) or not 2 * FOLDS <= n <= _KEPT:
        return []
    return np.array_split(np.random.default_rng(0).permutation(n), FOLDS)


def left_out(
    setting: Setting, rows: Rows, told: Labelled, count: int | None, own: NDArray
) -> tuple[Member, Moments]:
    """A member that has read the rows, and the leave-one-out moments at `own`."""
    x = setting.columns(rows.views)
    member, found = members.read(setting, x, rows.doubts, told, count)
    if found:
        return member, jax.tree.map(lambda a: a[own], found)
    # With neighbours, each is a query among its nearest other rows.
    assert count
    near = others(setting.tokens(rows.views), own, count, setting.gp().kernel)
    queries = rows.views[own], np.zeros((len(own), EXTRA)), near
    found = runner.run(member, queries, count)
    bars = rows.doubts[own] @ np.mean(setting.values.bar[:, EXTRA:] ** 2, 0)
    return member, found._replace(variance=found.variance + bars)


class Candidate(NamedTuple):
    """A member whose hyperparameters are fitted, and which has no weight yet.

    A row that is left out has still helped to set the hyperparameters, and so is missed
    by less than a new one. On a wide table the setting therefore has one set of values
    for each fold, fitted without that fold, and a row is judged under its fold's.

    Attributes:
      found: the result of its search on all the rows.
      optimism: on other tables, e^(p/n) for the p values that the rows have set.
    """

    setting: Setting
    found: Found
    optimism: float

    def read(
        self, rows: Rows, told: Labelled, count: int | None
    ) -> tuple[Member, Moments]:
        """The member that has read the rows, and the kept rows' leave-one-out moments.

        Args:
          count: each query attends to this many nearest rows.
        """
        member, found = left_out(self.setting, rows, told, count, kept(rows))
        found = jax.tree.map(np.array, found)
        for k, fold in enumerate(_folds(rows)):
            values = jax.tree.map(lambda a, k=k: a[[k]], self.setting.values)
            blind = dataclasses.replace(self.setting, values=values)
            honest = left_out(blind, rows, told, count, fold)[1]
            for whole, own in zip(found, honest, strict=True):
                whole[fold] = own
        return member, found


def _directions(rises: NDArray, views: NDArray) -> NDArray:
    """The axes along which a mean changes most, scaled to an sd of 1 over the rows."""
    sizes, axes = np.linalg.eigh(rises[EXTRA:, EXTRA:])
    axes = (axes * (sizes > 1e-9 * sizes.max()))[:, : -EXTRA - 1 : -1]
    return axes / np.std(views @ axes, 0).clip(1e-9)


def in_blocks(setting: Setting, rows: Rows, size: int | None) -> Setting:
    """The setting with blocks of this size, of rows that are near under its kernel."""
    if not size:
        return setting
    blocks = Blocks.of(setting.places(setting.tokens(rows.views)), size)
    return dataclasses.replace(setting, blocks=blocks)


def _problem(setting: Setting, rows: Rows, labels: Problem) -> Problem:
    doubts = np.pad(rows.doubts, ((0, 0), (EXTRA, 0)))
    return labels._replace(x=setting.columns(rows.views), doubts=doubts)


def fit_one(
    parts: Parts,
    rows: Rows,
    labels: Problem,
    kind: Kind,
    belief: Belief,
    seed: int,
    directions: NDArray | None = None,
    earlier: Candidate | None = None,
) -> Candidate:
    """One member of this kind, fitted under its space and prior on all the rows.

    Args:
      labels: a problem whose `x` and `doubts` are still to be filled in.
      directions: of its extra columns, if it has any.
      earlier: the same member fitted to like labels, which the search goes on from.
    """
    n, (space, prior) = len(rows.views), belief
    if directions is None:
        directions = np.zeros((len(rows.is_read), EXTRA))
    setting = Setting(kind, space.values(prior.centre), directions, space.is_code)
    problem, start = _problem(setting, rows, labels), earlier.found if earlier else None
    found = search(problem, space, prior, parts.draws(rows), seed, start)
    setting = dataclasses.replace(setting, values=found.values)
    freedom = found.freedom + rows.numbers * directions.any()
    return Candidate(setting, found, np.exp(freedom / (n * labels.targets)))


def finished(
    parts: Parts, own: Candidate, rows: Rows, labels: Problem, belief: Belief
) -> Candidate:
    """The candidate with a large table's blocks, or with a wide one's refits."""
    if not (folds := _folds(rows)):
        return own._replace(setting=in_blocks(own.setting, rows, parts.block))
    problem, (space, prior) = _problem(own.setting, rows, labels), belief
    space, everything = space.with_bend(own.setting.values.bend[0]), kept(rows)
    rests = (problem.take(np.setdiff1d(everything, fold)) for fold in folds)
    each = (search(rest, space, prior, 1, 0).values for rest in rests)
    values = jax.tree.map(lambda *a: np.concatenate(a), *each)
    return Candidate(dataclasses.replace(own.setting, values=values), own.found, 1.0)


def fit(
    parts: Parts,
    rows: Rows,
    labels: Problem,
    bends: tuple[float, float],
    seed: int,
    advance: runner.Advance,
    prior_of: Callable[..., Belief] = priors.of_member,
) -> dict[str, Candidate]:
    """The table's members by name, each fitted to the labels.

    Args:
      labels: as for `fit_one`.
      bends: the bounds on the bend of the labels' transform.
      prior_of: gives a member's space and prior, as `priors.of_member` does.
    """
    fitted, rises = {}, None
    for name in parts.names(rows):
        kind, directions, read = KINDS.get(name, KINDS["round"]), None, rows
        # A wide table has no directions, since they would have seen every fold.
        is_many = len(rows.views) > _ROWS_TO_TURN * rows.numbers and not _folds(rows)
        if name == UNGROUPED:
            read = rows._replace(is_read=rows.is_read & (rows.levels < _GROUPS))
        elif rises is not None and is_many:
            directions = _directions(rises, rows.views[:, kind.view])
        extra = 0 if directions is None else directions.any(0).sum()
        belief = prior_of(kind, read, extra, bends)
        own = fit_one(parts, rows, labels, kind, belief, seed, directions)
        fitted[name], found = finished(parts, own, rows, labels, belief), own.found
        # Later members take the first one's transform, and the round one's slopes.
        bends = found.values.bend[0], found.values.bend[0]
        rises = found.rises if kind.form.is_matern else None
        advance(1)
    return fitted
