"""Figures 1 and 15: three transformers and the exact GP, on maps.

The first is trained for its map, and the second is written for its map's fitted GP. The
third finds that GP in its layers, and has the same weights for both maps.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.base import clone

from ppd_icl import datasets
from ppd_icl.errors import PPDWarning
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.experiments import demo, jobs
from ppd_icl.experiments.catalog import Preset
from ppd_icl.experiments.walker import walker_sample, walker_truth
from ppd_icl.plots.maps import maps
from ppd_icl.support.files import PathLike
from ppd_icl.tables.queries import Grid
from ppd_icl.validation import folds as validation
from ppd_icl.validation import scoring

Table = tuple[pd.DataFrame, pd.Series]

# The largest contexts that the paper's two models train on.
N_MAX = {"sacramento": 552, "walker": 384}


def walker_context(folder: PathLike) -> Table:
    """200 of the 470 samples, drawn with the generator and seed of the paper's code."""
    X, y = walker_sample(folder)
    rows = np.sort(np.random.default_rng(3).choice(len(y), 200, replace=False))
    return X.iloc[rows], y.iloc[rows]


def sweep(name: str, data: Table, preset: Preset) -> jobs.Sweep:
    """A model to be trained on the prior that was fitted to these data."""
    X, y = data
    fitted = PPDRegressor().fit(X, y)
    depth = max(preset.depths)
    config = preset.config(
        d=2,
        depth=depth,
        n_min=128,
        n_max=N_MAX[name],
        step=0.05 if preset.training == "paper" else None,
        # The prior's inputs have variance 1/d, and its labels about 1.
        lengthscale=np.round(fitted.lengthscale_ / X.std().to_numpy() / 2**0.5, 3),
        amplitude=round(fitted.amplitude_ / float(y.std()), 3),
        noise=round(fitted.noise_ / float(y.std()), 3),
    )
    return jobs.Sweep(f"{name}-L{depth}", "trained", config)


def walker_sweep(folder: PathLike, preset: Preset) -> jobs.Sweep:
    return sweep("walker", walker_context(folder), preset)


def _estimators(own: jobs.Sweep, data: Table, output: Path) -> dict[str, PPDRegressor]:
    model = jobs.trained(own.name, own.config, output)
    untrained = PPDRegressor(bins=256).fit(*data)
    trained = PPDRegressor(bins=256, checkpoint=model).fit(*data)
    in_layers = PPDRegressor(bins=256, construction="empirical_bayes", depth=16)
    return {
        "trained": trained,
        "untrained": untrained,
        "fit in the layers": in_layers.fit(*data),
        "exact GP": untrained.exact_twin(),
    }


def _maps(
    estimators: dict[str, PPDRegressor], data: Table, grid: Grid
) -> tuple[Figure, dict[str, dict[str, float]]]:
    queries = grid.table()
    summaries = {
        name: e.predict_distribution(queries).summary()
        for name, e in estimators.items()
    }
    gaps = {
        name: (s["mean"] - summaries["exact GP"]["mean"]).abs()
        for name, s in summaries.items()
    }
    scores = {
        name: {"gap_rms": float(np.sqrt(np.mean(gap**2))), "gap_max": gap.max()}
        for name, gap in gaps.items()
    }
    return maps(*data, queries.to_numpy(), summaries, grid.shape), scores


def _long(
    scores: pd.DataFrame, gaps: dict[str, dict[str, float]], prior: str, n: int
) -> pd.DataFrame:
    rows = [
        (model, metric, value, own.get(f"{metric}_stderr"))
        for model, own in scores.join(pd.DataFrame(gaps).T).iterrows()
        for metric, value in own.items()
        if not str(metric).endswith("_stderr")
    ]
    return pd.DataFrame(rows, columns=["model", "metric", "value", "stderr"]).assign(
        prior=prior, d=2, n=n
    )


def sacramento(
    own: jobs.Sweep, output: Path, folds: int
) -> tuple[pd.DataFrame, Figure]:
    data = datasets.sacramento()
    # The trained model's uncertified answers are what is being measured here.
    with warnings.catch_warnings(action="ignore", category=PPDWarning):
        estimators = _estimators(own, data, output)
        figure, gaps = _maps(estimators, data, demo.sacramento_grid())
        tables = {
            k: validation.cross_validate(clone(estimators[k]), *data, folds).scores
            for k in ("trained", "untrained", "fit in the layers")
        }
    scores = {name: table.loc["transformer"] for name, table in tables.items()}
    scores["exact GP"] = tables["untrained"].loc["exact"]
    return _long(pd.DataFrame(scores).T, gaps, "sacramento", len(data[1])), figure


def walker(
    own: jobs.Sweep, output: Path, folder: PathLike, stride: int
) -> tuple[pd.DataFrame, Figure]:
    data, (X, y) = walker_context(folder), walker_truth(folder)

    def score(estimator: PPDRegressor) -> pd.Series:
        cells = np.arange(0, len(y), stride)
        parts = np.array_split(cells, -(-len(cells) // 13_000))  # Each has 256 bins.
        found = (estimator.predict_distribution(X.iloc[i]) for i in parts)
        rows = map(scoring.pointwise, found, (y.to_numpy()[i] for i in parts))
        return scoring.summarize(pd.concat(rows, ignore_index=True))

    with warnings.catch_warnings(action="ignore", category=PPDWarning):
        estimators = _estimators(own, data, output)
        figure, gaps = _maps(estimators, data, Grid(X, 100))
        scores = pd.DataFrame({name: score(e) for name, e in estimators.items()}).T
    # Neighbouring cells are not independent, so no standard error is claimed.
    return _long(scores, gaps, "walker lake", len(data[1])).assign(
        stderr=np.nan
    ), figure
