"""Ordinary kriging against PyKrige, and a trend with a season against scikit-learn."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.model_selection import KFold

from ppd_icl import datasets
from ppd_icl.experiments.benchmark import peers, timing
from ppd_icl.experiments.benchmark.timing import Row
from ppd_icl.regression.estimator import PPDRegressor
from ppd_icl.tables.observations import read_training

JURA_HELP = (
    "write jura.pred and jura.val of the R package gstat to one jura.csv, and give its "
    "folder as --jura_dir"
)
_KRIGING: dict[str, Any] = {"kernel": "matern12", "prior_mean": "estimated"}
_VARIOGRAMS = ("exponential", "spherical")

logger = logging.getLogger("ppd_icl")


def _scores(work: str, answer: Any, y: Any) -> Iterator[Row]:
    yield work, "RMSE", np.mean((answer[0] - y) ** 2) ** 0.5, ""
    yield work, "log score", -stats.norm.logpdf(y, *answer).mean(), "nats"


def _pykrige(X: Any, y: Any, queries: Any, name: str, given: Any = None) -> NDArray:
    """Its nugget is measurement error, and its variance that of a new label."""
    from pykrige.ok import OrdinaryKriging

    places, where = (np.asarray(a)[:, :2].astype(float).T for a in (X, queries))
    model = OrdinaryKriging(*places, np.asarray(y), name, given, exact_values=False)
    mean, variance = model.execute("points", *where)
    return np.array([mean, variance**0.5])


def _same_variogram(work: str, X: Any, y: Any, queries: Any) -> Iterator[Row]:
    model = PPDRegressor(**_KRIGING, anisotropy="none").fit(X, y)
    given = {"psill": model.amplitude_**2, "nugget": model.noise_**2}
    given["range"] = 3 * model.lengthscale_.item()
    theirs = _pykrige(X, y, queries, "exponential", given)
    gap = timing.gap(model.predict(queries, return_std=True), theirs)
    yield work, "worst gap to PyKrige for the same variogram", gap, "sd"


def _methods(X: pd.DataFrame, y: Any, queries: pd.DataFrame) -> dict[str, Any]:
    def ours(columns: Any, **options: Any) -> NDArray:
        model = PPDRegressor(**options).fit(X[columns], y)
        return np.array(model.predict(queries[columns], return_std=True))

    places = X.columns[:2]
    found = {"the default": ours(places), "ordinary kriging": ours(places, **_KRIGING)}
    if X.shape[1] > 2:
        found["ordinary kriging with categories"] = ours(X.columns, **_KRIGING)
    return found | {f"PyKrige, {k}": _pykrige(X, y, queries, k) for k in _VARIOGRAMS}


def _walker(folder: str) -> Iterator[Row]:
    X, y = datasets.walker_sample(folder)
    field, truth = datasets.walker_truth(folder)
    yield from _same_variogram("Walker Lake", X, y, field[::37])
    for name, answer in _methods(X, y, field).items():
        yield from _scores(f"Walker Lake, {name}", answer, truth)


def _jura(folder: str) -> Iterator[Row]:
    X, y = read_training(
        Path(folder) / "jura.csv", "Cd", ["Xloc", "Yloc", "Rock", "Landuse"]
    )
    yield from _same_variogram("Jura", X.iloc[:259, :2], y[:259], X.iloc[259:, :2])
    answers: dict[str, NDArray] = {}
    for train, test in KFold(5, shuffle=True, random_state=0).split(X):
        found = _methods(X.iloc[train], y.iloc[train], X.iloc[test])
        for name, answer in found.items():
            answers.setdefault(name, np.zeros((2, len(y))))[:, test] = answer
    for name, answer in answers.items():
        yield from _scores(f"Jura, {name}", answer, y)


def _mauna_loa() -> Iterator[Row]:
    """scikit-learn is told the period, in years, and gets the best of three starts."""
    from statsmodels.datasets import co2

    months = co2.load_pandas().data.resample("MS").mean().dropna().reset_index()
    X, y = months.iloc[:, :1], months.co2.to_numpy()
    is_past = (X.iloc[:, 0] < "1997").to_numpy()
    years = ((X - X[is_past].mean()) / pd.Timedelta(days=365.25)).to_numpy(float)
    for form in ("linear+periodic*rbf", "rbf+periodic*rbf+matern32"):
        ours = PPDRegressor(kernel=form).fit(X[is_past], y[is_past])
        work = f"Mauna Loa, {form}"
        yield work, "period found", ours.hyperparameters_["periodic*rbf.period"], "days"
        yield from _scores(
            work, ours.predict(X[~is_past], return_std=True), y[~is_past]
        )
        models = []
        for scale in (3.0, 20.0, 100.0):
            rest = {
                "linear+periodic*rbf": 0.01 * sk.DotProduct(1e-9, "fixed"),
                "rbf+periodic*rbf+matern32": 1.0 * sk.RBF(scale)
                + 0.01 * sk.Matern(scale / 20),
            }[form]
            kernel = (
                rest
                + 0.1 * sk.ExpSineSquared() * sk.RBF(scale)
                + sk.WhiteKernel(1e-3, (1e-8, 1))
            )
            model = GaussianProcessRegressor(kernel, normalize_y=True)
            models.append(model.fit(years[is_past], y[is_past]))
        best = max(models, key=lambda model: model.log_marginal_likelihood_value_)
        answer = best.predict(years[~is_past], return_std=True)
        yield from _scores(f"{work}, scikit-learn", answer, y[~is_past])


def run(walker_dir: str | None, jura_dir: str | None) -> Iterator[Row]:
    if peers.is_installed("statsmodels"):
        yield from _mauna_loa()
    if peers.is_installed("pykrige"):
        for name, folder, work, cure in (
            ("Walker Lake", walker_dir, _walker, datasets.WALKER_HELP),
            ("Jura", jura_dir, _jura, JURA_HELP),
        ):
            if folder:
                yield from work(folder)
            else:
                logger.warning(f"{name} is left out: {cure}")
