"""What the `predict` command says of a fitted model, on standard error."""

import collections
import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl.estimators import sensitivity
from ppd_icl.estimators.adaptive import AdaptiveRegressor
from ppd_icl.estimators.regressor import PPDRegressor

logger = logging.getLogger("ppd_icl")


def _digits(values: Any) -> str:
    return ",".join(f"{value:.6g}" for value in np.atleast_1d(values))


def describe_fit(fitted: AdaptiveRegressor | PPDRegressor) -> None:
    logger.info(
        f"{len(fitted.y_train_):,} rows; features: {', '.join(fitted.features_.names)}"
    )
    if isinstance(fitted, AdaptiveRegressor):
        for line in fitted.describe().splitlines():
            logger.info(line)
        return
    options = fitted.fitted_.options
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
    gaps = sensitivity.doubled(fitted.fitted_, queries, 256)
    logger.info(
        f"with twice the neighbours, on a sample of the queries, the mean moves by "
        f"{gaps['mean']['median']:.2g} sd (95% under {gaps['mean'].q95:.2g}) and the "
        f"sd by {gaps.sd['median']:.1%} (95% under {gaps.sd.q95:.1%})"
    )
