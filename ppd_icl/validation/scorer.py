"""The CRPS as a scorer for scikit-learn's searches and cross-validation."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from ppd_icl.errors import require
from ppd_icl.estimators.inputs import check_order
from ppd_icl.tables.schema import familiar


def crps_scorer(estimator: Any, X: ArrayLike, y: ArrayLike) -> float:
    """Minus the mean CRPS, in the target's units. Pass it to scikit-learn as `scoring`.

    The CRPS judges the whole distribution, where R² judges only its mean. The sign is
    turned because scikit-learn takes the greatest score as the best.

    Args:
      estimator: a fitted regressor of this package, or a `Pipeline` that ends with one,
        or a search over either.
      X, y: the rows to score, as for `fit`.
    """
    check_order(X, y=y)
    if hasattr(estimator, "best_estimator_"):
        return crps_scorer(estimator.best_estimator_, X, y)
    if isinstance(estimator, Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return crps_scorer(estimator[-1], X, np.asarray(familiar(y)))
    require(
        hasattr(estimator, "predict_distribution"),
        f"{type(estimator).__name__} has no predict_distribution, and so no CRPS; for "
        "classes use scoring='neg_log_loss'",
    )
    found = estimator.predict_distribution(X)
    labels = np.asarray(familiar(y), float).reshape(found.answered.shape)
    return -float(np.mean(found.crps(labels)))
