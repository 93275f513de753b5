"""What the `predict` command says of a fitted model, and what it draws."""

import collections
import logging
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl import files
from ppd_icl.regression import checkups, validation
from ppd_icl.regression.estimator import PPDRegressor
from ppd_icl.regression.features import Features

logger = logging.getLogger("ppd_icl")


def _digits(values: Any) -> str:
    return ",".join(f"{value:.6g}" for value in np.atleast_1d(values))


def describe_fit(fitted: PPDRegressor) -> None:
    (X, y), options = fitted.training_table(), fitted.fitted_.options
    logger.info(f"{len(y):,} rows; features: {', '.join(X)}")
    if (sides := fitted.observed_.columns.get("censored")) is not None:
        logger.info(
            f"censored: {np.sum(sides < 0):,} at most, {np.sum(sides > 0):,} at least"
        )
    values = fitted.hyperparameters_ | {"prior_mean": fitted.prior_mean_}
    lines = collections.defaultdict(list)
    for name, value in values.items():
        owner, _, role = name.rpartition(".")
        lines[owner and f"{owner}: "].append(f"{role}={_digits(value)}")
    for owner, words in lines.items():
        logger.info(owner + " ".join(words))
    among = f", on each query's {fitted.neighbors_} nearest rows" * bool(
        fitted.neighbors_
    )
    logger.info(f"solved by {fitted.construction_} in {fitted.precision_}{among}")
    if fitted.mixture_ is not None:
        for row in fitted.mixture_.itertuples():
            logger.info(
                f"mixture weight {row.weight:.4f}: "
                f"lengthscale={_digits(row.lengthscale)} noise={row.noise:.6g}"
            )
    # With neighbours, each row would cost as much as a query.
    if options.likelihood.weight and not fitted.neighbors_:
        rows = fitted.discounted_rows()
        logger.info(f"rows discounted as outliers: {len(rows):,}")
        for row in rows.head(10).itertuples():
            logger.info(
                f"row {row.Index}: {row.observed:.6g} where {row.fitted:.6g} is "
                f"expected; weight {row.weight:.2g}"
            )


def describe_neighbors(fitted: PPDRegressor, queries: NDArray) -> None:
    gaps = checkups.doubled(fitted.fitted_, queries, 256)
    logger.info(
        f"with twice the neighbours, on a sample of the queries, the mean moves by "
        f"{gaps['mean']['median']:.2g} sd (95% under {gaps['mean'].q95:.2g}) and the "
        f"sd by {gaps.sd['median']:.1%} (95% under {gaps.sd.q95:.1%})"
    )


def is_drawn_in_place(features: Features) -> bool:
    """As a band or as maps. Otherwise a plot sets predictions against observations."""
    return features.width <= 2 and not features.schema.levels


def plot(
    fitted: PPDRegressor,
    x: NDArray,
    summary: pd.DataFrame,
    shape: tuple[int, ...] | None,
    path: files.PathLike,
) -> None:
    """`summary` has `sd`, `observed`, any `p_exceeds_…` and any `exposure`."""
    from ppd_icl.plots import canvas, maps, predictions  # Matplotlib is slow to import.

    (X, y), columns = fitted.training_table(), fitted.observed_.columns
    options, features = fitted.fitted_.options, fitted.features_
    if is_drawn_in_place(features):
        if "exposure" in columns:  # Counts can be compared only as rates.
            y = (y / columns["exposure"]).rename(f"{y.name} per unit of exposure")
            counts = ["mean", "low", "high", "sd"]
            summary[counts] = summary[counts].div(summary.get("exposure", 1), axis=0)
        if options.latent and not options.likelihood.additive:  # f is on another scale.
            y = (np.nan * y).rename(f"f, of {y.name}")
        if features.width == 1:
            figure = predictions.band(X, y, features.table(x), summary, columns)
        else:
            queries = features.table(x)
            figure = maps.maps(X, y, queries, {"": summary}, shape, features.lonlat)
    else:
        title = "the queries"
        if summary.observed.isna().all():
            summary = validation.held_out_rows(fitted)
            title = "the data, each fifth held out in turn"
        is_binary = options.likelihood.labels.is_binary and not options.latent
        draw = predictions.reliability if is_binary else predictions.against_observed
        figure = draw(summary.observed, summary, y.name, title)
    canvas.save(figure, path)
