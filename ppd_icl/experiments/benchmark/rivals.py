"""Other ways to a predictive distribution on a table, each scored as ours is."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

# Boosting gives only quantiles, so every method's CRPS is worked out from these.
LEVELS = (np.arange(10) + 0.5) / 10

# scikit-learn's GP is fitted on up to the first, and conditioned on up to the second.
_FIT_ROWS, _GP_ROWS = 1000, 11_000


class Split(NamedTuple):
    X: NDArray
    y: NDArray
    queries: NDArray
    targets: NDArray


def scores(
    targets: NDArray, quantiles: NDArray, log_density: NDArray | None = None
) -> dict[str, float]:
    """From the quantiles at `LEVELS`, [q, levels]."""
    miss = targets[:, None] - quantiles
    found = {
        "CRPS": 2 * np.mean(miss * (LEVELS - (miss < 0))),
        "90% coverage": np.mean((miss[:, 0] >= 0) & (miss[:, -1] <= 0)),
    }
    return found if log_density is None else {"log score": -log_density.mean()} | found


def _of_normal(targets: NDArray, mean: NDArray, sd: NDArray) -> dict[str, float]:
    quantiles = stats.norm.ppf(LEVELS, mean[:, None], sd[:, None])
    return scores(targets, quantiles, stats.norm.logpdf(targets, mean, sd))


def scikit_learn_gp(split: Split) -> dict[str, float]:
    """RBF with a lengthscale for each standardised feature."""
    order = np.random.default_rng(0).permutation(len(split.y))
    scaler, d = StandardScaler().fit(split.X), split.X.shape[1]
    X, y = scaler.transform(split.X)[order], split.y[order]
    kernel = 1.0 * RBF(np.full(d, d**0.5), (1e-3, 1e3)) + WhiteKernel(0.1, (1e-8, 10))
    model = GaussianProcessRegressor(kernel, normalize_y=True)
    model.fit(X[:_FIT_ROWS], y[:_FIT_ROWS])
    if len(y) > _FIT_ROWS:
        model.set_params(kernel=model.kernel_, optimizer=None)
        model.fit(X[:_GP_ROWS], y[:_GP_ROWS])
    found = model.predict(scaler.transform(split.queries), return_std=True)
    return _of_normal(split.targets, *found)


def ngboost(split: Split) -> dict[str, float]:
    """As its authors do: a held-out fifth picks the rounds, for a fit to all rows."""
    from ngboost import NGBRegressor

    share = min(1.0, 4000 / len(split.y))
    given = {"learning_rate": 0.04, "minibatch_frac": share, "random_state": 0}
    X, X_held, y, y_held = train_test_split(*split[:2], test_size=0.2, random_state=0)
    first = NGBRegressor(n_estimators=1000, verbose=False, **given)
    first.fit(X, y, X_held, y_held, early_stopping_rounds=50)
    rounds = first.best_val_loss_itr + 1
    model = NGBRegressor(n_estimators=rounds, verbose=False, **given).fit(*split[:2])
    found = model.pred_dist(split.queries).params
    return _of_normal(split.targets, found["loc"], found["scale"])


def quantile_boosting(split: Split) -> dict[str, float]:
    """One model for each level, with twice the default rounds. It takes NaN."""
    models = (
        HistGradientBoostingRegressor("quantile", quantile=p, max_iter=200)
        for p in LEVELS
    )
    found = [
        model.set_params(random_state=0).fit(*split[:2]).predict(split.queries)
        for model in models
    ]
    return scores(split.targets, np.sort(np.column_stack(found), 1))
