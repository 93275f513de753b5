"""The rows that an answer leans on, by the members' own attention."""

import itertools

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.predictor.adaptive import shifts
from ppd_icl.predictor.adaptive.classes import ClassParams
from ppd_icl.predictor.adaptive.encoder import Queries
from ppd_icl.predictor.adaptive.ensemble import Params
from ppd_icl.predictor.adaptive.members import Member


def heaviest(
    params: Params | ClassParams,
    members: dict[str, Member],
    count: int,
    queries: Queries,
    near: dict[str, NDArray] | None,
) -> tuple[NDArray, NDArray]:
    """The places of each query's heaviest rows, and their weights, each [q, count].

    A row's weight is its score in the members' last layer, averaged as the members are
    pooled, and over the ways to fill the query's missing cells.
    """
    (q, ways), each = queries.views.shape[:2], []
    pool = shifts.of_queries(params.shifts, queries.views, params.pool).pool
    for (name, member), way in itertools.product(members.items(), range(ways)):
        share = pool[name] / (ways * sum(pool.values())).clip(1e-300)
        found = member.attention(queries.views[:, way], near and near[name][:, way])
        places, scores = jax.device_get(found)
        each.append((places, share[:, None] * scores))
    best, weights = np.zeros((q, count), int), np.zeros((q, count))
    for i in range(q):
        places, scores = (
            np.concatenate([a[i] for a in own]) for own in zip(*each, strict=True)
        )
        rows, index = np.unique(places, return_inverse=True)
        total = np.bincount(index, scores)
        order = np.argsort(-abs(total), stable=True)[:count]
        best[i, : len(order)], weights[i, : len(order)] = rows[order], total[order]
    return best, weights
