"""Ordinary kriging against PyKrige, and a trend with a season against scikit-learn."""

import itertools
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

from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.experiments.benchmark import peers, timing
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.experiments.walker import WALKER_HELP, walker_sample, walker_truth
from ppd_icl.gp import exact
from ppd_icl.support import sharding
from ppd_icl.tables.observations import read_training

JURA_HELP = (
    "write jura.pred of the R package gstat to jura.csv, and give its folder as "
    "--jura_dir"
)
_YEAR = 365.25
_KRIGING: dict[str, Any] = {"kernel": "matern12", "prior_mean": "estimated"}

# PyKrige's fit of a variogram is erratic, so it gets the best of these, in hindsight.
_VARIOGRAMS = [
    {"variogram_model": name, "nlags": lags, "weight": weight}
    for name, lags, weight in itertools.product(
        ("exponential", "spherical"), (6, 20, 50), (False, True)
    )
]

logger = logging.getLogger("ppd_icl")


def _scores(work: str, answer: Any, y: Any) -> Iterator[Measurement]:
    yield work, "RMSE", np.mean((answer[0] - y) ** 2) ** 0.5, ""
    yield work, "log score", -stats.norm.logpdf(y, *answer).mean(), "nats"


def _pykrige(X: Any, y: Any, queries: Any, **variogram: Any) -> NDArray:
    """Its nugget is measurement error, and its variance that of a new label."""
    from pykrige.ok import OrdinaryKriging

    places, where = (np.asarray(a)[:, :2].astype(float).T for a in (X, queries))
    model = OrdinaryKriging(*places, np.asarray(y), **variogram, exact_values=False)
    mean, variance = model.execute("points", *where)
    return np.array([mean, variance**0.5])


def _same_variogram(work: str, X: Any, y: Any, queries: Any) -> Iterator[Measurement]:
    model = PPDRegressor(**_KRIGING, anisotropy="none").fit(X, y)
    given = {"psill": model.amplitude_**2, "nugget": model.noise_**2}
    given["range"] = 3 * model.lengthscale_.item()
    theirs = _pykrige(
        X, y, queries, variogram_model="exponential", variogram_parameters=given
    )
    gap = timing.gap(model.predict(queries, return_std=True), theirs)
    yield work, "worst gap to PyKrige for the same variogram", gap, "sd"


def _methods(X: pd.DataFrame, y: Any, queries: pd.DataFrame) -> dict[Any, NDArray]:
    def ours(columns: Any, **options: Any) -> NDArray:
        model = PPDRegressor(**options).fit(X[columns], y)
        return np.array(model.predict(queries[columns], return_std=True))

    places = X.columns[:2]
    found = {"the default": ours(places), "ordinary kriging": ours(places, **_KRIGING)}
    if X.shape[1] > 2:
        found["ordinary kriging with categories"] = ours(X.columns, **_KRIGING)
    return found | {i: _pykrige(X, y, queries, **v) for i, v in enumerate(_VARIOGRAMS)}


def _compared(work: str, answers: dict[Any, NDArray], y: Any) -> Iterator[Measurement]:
    theirs = [answers.pop(i) for i in range(len(_VARIOGRAMS))]
    theirs.sort(key=lambda answer: np.sum((answer[0] - y) ** 2))
    answers[f"PyKrige, the best of {len(theirs)} variograms"] = theirs[0]
    for name, answer in answers.items():
        yield from _scores(f"{work}, {name}", answer, y)


def _walker(folder: str) -> Iterator[Measurement]:
    X, y = walker_sample(folder)
    field, truth = walker_truth(folder)
    yield from _same_variogram("Walker Lake", X, y, field[::37])
    yield from _compared("Walker Lake", _methods(X, y, field), truth)


def _jura(folder: str) -> Iterator[Measurement]:
    X, y = read_training(
        Path(folder) / "jura.csv", "Cd", ["Xloc", "Yloc", "Rock", "Landuse"]
    )
    yield from _same_variogram("Jura", X.iloc[:200, :2], y[:200], X.iloc[200:, :2])
    answers: dict[Any, NDArray] = {}
    for train, test in KFold(5, shuffle=True, random_state=0).split(X):
        found = _methods(X.iloc[train], y.iloc[train], X.iloc[test])
        for name, answer in found.items():
            answers.setdefault(name, np.zeros((2, len(y))))[:, test] = answer
    yield from _compared("Jura", answers, y)


def _scikit_learn(form: str, years: NDArray, y: NDArray, is_fixed: bool) -> Any:
    """The best of three starts, each at a period of one year."""

    def fitted(scale: float) -> GaussianProcessRegressor:
        rest = {
            "linear+periodic*rbf": 0.01 * sk.DotProduct(1e-9, "fixed"),
            "rbf+periodic*rbf+matern32": 1.0 * sk.RBF(scale)
            + 0.01 * sk.Matern(scale / 20),
        }[form]
        cycle = sk.ExpSineSquared(periodicity_bounds="fixed" if is_fixed else (0.1, 10))
        kernel = rest + 0.1 * cycle * sk.RBF(scale) + sk.WhiteKernel(1e-3, (1e-8, 1))
        return GaussianProcessRegressor(kernel, normalize_y=True).fit(years, y)

    models = map(fitted, (3.0, 20.0, 100.0))
    return max(models, key=lambda model: model.log_marginal_likelihood_value_)


def _mauna_loa() -> Iterator[Measurement]:
    from statsmodels.datasets import co2

    months = co2.load_pandas().data.resample("MS").mean().dropna().reset_index()
    X, y = months.iloc[:, :1], months.co2.to_numpy()
    is_past = (X.iloc[:, 0] < "1997").to_numpy()
    years = ((X - X[is_past].mean()) / pd.Timedelta(days=_YEAR)).to_numpy(float)
    forms = "linear+periodic*rbf", "rbf+periodic*rbf+matern32"
    for form, period in itertools.product(forms, (_YEAR, None)):
        work = f"Mauna Loa, {form}, period {'given' if period else 'fitted'}"
        ours = PPDRegressor(kernel=form, period=period).fit(X[is_past], y[is_past])
        with sharding.float64_on_host():
            evidence = exact.log_marginal_likelihood(*ours.model_.gps, ours.model_.rows)
        yield work, "period", ours.hyperparameters_["periodic*rbf.period"], "days"
        yield work, "log marginal likelihood", float(evidence), "nats"
        answer = ours.predict(X[~is_past], return_std=True)
        yield from _scores(work, answer, y[~is_past])

        work = f"{work}, scikit-learn"
        theirs = _scikit_learn(form, years[is_past], y[is_past], bool(period))
        evidence = theirs.log_marginal_likelihood_value_
        yield work, "log marginal likelihood", evidence, "nats"
        answer = theirs.predict(years[~is_past], return_std=True)
        yield from _scores(work, answer, y[~is_past])


def run(walker_dir: str | None, jura_dir: str | None) -> Iterator[Measurement]:
    if peers.is_installed("statsmodels"):
        yield from _mauna_loa()
    if peers.is_installed("pykrige"):
        for name, folder, work, cure in (
            ("Walker Lake", walker_dir, _walker, WALKER_HELP),
            ("Jura", jura_dir, _jura, JURA_HELP),
        ):
            if folder:
                yield from work(folder)
            else:
                logger.warning(f"{name} is left out: {cure}")
