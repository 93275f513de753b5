"""Why a model gave an answer: the rows that it leans on, and each feature's share.

A share is a Shapley value. A *walk* goes from one of the table's rows to the query, and
changes one feature at a time, in a random order. A feature's share is the mean change
in the answer at its step. Each step is an ordinary query.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial import distance

# A query is walked to from so many rows, twice each. They are picked among so many.
_STARTS, _HERD = 16, 1024

# Importances come from this many walks in all.
_WALKS = 256

# The most steps that are answered together.
_STEPS = 4096

# From features [q, d] to the numbers that are explained, [q, k].
Answer = Callable[[NDArray], NDArray]


class Explanation(NamedTuple):
    """What stands behind the answers to q queries.

    Attributes:
      rows: the training rows that each answer leans on most, the heaviest first. Its
        columns are the `query`'s place; the `row`'s index and its `place` in
        `training_table()`; its `label`; and its `weight`, which may be negative. A
        saved model keeps only an index of whole numbers, and otherwise counts from 0.
      shares: how far each feature moves the answer from `baseline`, [q, features].
      baseline: the answer for typical rows, [q]. With the shares it sums to the answer.
    """

    rows: pd.DataFrame
    shares: pd.DataFrame
    baseline: NDArray


def _typical(x: NDArray, count: int) -> NDArray:
    """A few rows whose ranks are spread as all are, by herding (Chen et al., 2010)."""
    x = x[np.random.default_rng(0).permutation(len(x))[:_HERD]]
    ranks = pd.DataFrame(x).rank(pct=True).fillna(-1).to_numpy()
    apart, chosen = distance.cdist(ranks, ranks), np.zeros(0, int)
    central = apart.mean(0)
    while len(chosen) < min(count, len(x)):
        cost = central - apart[chosen].sum(0) / (len(chosen) + 1)
        cost[chosen] = np.inf
        chosen = np.append(chosen, cost.argmin())
    return x[chosen]


def _turns(count: int, width: int) -> NDArray:
    """Each feature's step in each walk. Each second walk reverses the one before."""
    rng = np.random.default_rng(0)
    turns = rng.permuted(np.tile(np.arange(width), (-(-count // 2), 1)), axis=1)
    return np.stack([turns, width - 1 - turns], 1).reshape(-1, width)[:count]


def _changes(answer: Answer, starts: NDArray, ends: NDArray, turns: NDArray) -> NDArray:
    """The change in the answer at each feature's step of each walk, [walks, d, k]."""
    (count, d), parts = starts.shape, []
    for own in np.array_split(np.arange(count), -(-count * (d + 1) // _STEPS)):
        is_changed = turns[own, None] < np.arange(d + 1)[:, None]
        steps = np.where(is_changed, ends[own, None], starts[own, None])
        found = answer(steps.reshape(-1, d)).reshape(len(own), d + 1, -1)
        parts.append(np.take_along_axis(np.diff(found, axis=1), turns[own, :, None], 1))
    return np.concatenate(parts)


def shares(answer: Answer, rows: NDArray, x: NDArray) -> tuple[NDArray, NDArray]:
    """Each feature's share at the queries x, [q, d, k], and the baseline, [k].

    All queries share their walks, so that no share depends on what else was asked.
    """
    starts = _typical(rows, _STARTS).repeat(2, 0)
    turns, parts = _turns(*starts.shape), []
    for own in np.array_split(x, -(-x.size * len(starts) // (4 * _STEPS))):
        first, order = (np.tile(a, (len(own), 1)) for a in (starts, turns))
        found = _changes(answer, first, own.repeat(len(starts), 0), order)
        parts.append(found.reshape(len(own), len(starts), *found.shape[1:]).mean(1))
    return np.concatenate(parts), answer(starts).mean(0)


def importances(answer: Answer, rows: NDArray) -> NDArray:
    """The size of each feature's step in walks between rows, scaled to sum to 1."""
    starts, ends = rows[np.random.default_rng(0).integers(len(rows), size=(2, _WALKS))]
    sizes = abs(_changes(answer, starts, ends, _turns(*starts.shape))).sum((0, 2))
    return sizes / sizes.sum() if sizes.any() else sizes
