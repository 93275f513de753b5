"""Which rows are held out together: at random, by group, by block, or by time."""

import logging

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.cluster import KMeans
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from ppd_icl.errors import require
from ppd_icl.tables import globe
from ppd_icl.tables.schema import CATEGORY, Features, Schema, familiar

Splits = list[tuple[NDArray, NDArray]]

logger = logging.getLogger("ppd_icl")


def _column(
    name: str, given: ArrayLike | str, x: NDArray, features: Features
) -> pd.Series:
    """The values themselves, or the name of a feature."""
    if isinstance(given, str):
        require(
            given in features.names,
            f"{name} is {given!r}; name a feature, or give a value for each row",
        )
        return features.table(x)[given]
    require(np.shape(given) == (len(x),), f"{name} must have one value for each row")
    values = pd.Series(familiar(given)).reset_index(drop=True)
    require(values.notna().all(), f"{name} has missing values; remove those rows")
    return values


def _blocks(x: NDArray, features: Features, count: int, seed: int) -> NDArray:
    """Compact clusters of the places, by k-means."""
    columns = list(features.lonlat or features.numeric[:2])
    require(columns, "blocks need coordinates among the features; hold out by time")
    places = globe.embed(x[:, columns], (0, 1)) if features.lonlat else x[:, columns]
    most = len(np.unique(places.round(9), axis=0))
    require(
        isinstance(count, int | np.integer) and 2 <= count <= min(most, 1000),
        f"blocks is {count}; use 2 to {min(most, 1000):,}",
    )
    logger.info(f"{count} blocks in {', '.join(features.names[i] for i in columns)}")
    return KMeans(count, random_state=seed).fit_predict(places)


def _forward(time: pd.Series, folds: int) -> Splits:
    """Rows of one time stay together, and each fold is fitted on earlier rows only."""
    schema = Schema.of(frame := time.to_frame("time"))
    require(schema.kind(0) != CATEGORY, "time holds text; give dates or numbers")
    days = np.asarray(schema.encode(frame), float).ravel()
    rank = np.unique(days, return_inverse=True)[1]
    require(
        rank.max() >= folds,
        f"{rank.max() + 1} times cannot be cut into {folds + 1} parts; use fewer folds",
    )
    return [
        tuple(np.flatnonzero(np.isin(rank, part)) for part in pair)  # type: ignore[misc]
        for pair in TimeSeriesSplit(folds).split(np.arange(rank.max() + 1))
    ]


def make(
    x: NDArray,
    features: Features,
    folds: int,
    seed: int,
    groups: ArrayLike | str | None,
    blocks: int | None,
    time: ArrayLike | str | None,
) -> Splits:
    """For each fold, the rows to fit on and the rows to predict."""
    require(
        sum(way is not None for way in (groups, blocks, time)) < 2,
        "groups, blocks and time are three ways to hold rows out; choose one",
    )
    if time is not None:
        splits = _forward(_column("time", time, x, features), folds)
    elif groups is None and blocks is None:
        splits = list(KFold(folds, shuffle=True, random_state=seed).split(x))
    else:
        codes = (
            pd.factorize(_column("groups", groups, x, features))[0]
            if groups is not None
            else _blocks(x, features, blocks or 0, seed)
        )
        count = len(np.unique(codes))
        require(count > 1, "all rows are in one group; choose another column")
        if count < folds:
            logger.info(f"there are only {count} groups, so each is a fold")
        splitter = GroupKFold(min(folds, count), shuffle=True, random_state=seed)
        splits = list(splitter.split(x, groups=codes))
    require(
        all(len(train) > 1 for train, _ in splits),
        "a fold leaves only one row to fit on; use fewer folds, or add rows",
    )
    return splits
