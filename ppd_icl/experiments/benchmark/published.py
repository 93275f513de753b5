"""Tables with the published scores of pretrained transformers, scored as those were.

A folder has `NAME.csv.gz` for each table, as `splits` reads them, and `published.csv`,
with the columns `table`, `method`, `metric` and `value`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import integrate, stats
from sklearn import metrics

from ppd_icl.errors import require, require_choice
from ppd_icl.estimators.adaptive import AdaptiveClassifier, AdaptiveRegressor
from ppd_icl.experiments.ablation import PARTS, Ablated
from ppd_icl.experiments.benchmark import splits
from ppd_icl.experiments.benchmark.jobs import Jobs, Method
from ppd_icl.experiments.benchmark.rivals import Split
from ppd_icl.experiments.benchmark.timing import Measurement

_SCORES = "published.csv"

# The published methods that are shown, where a folder has them.
_RIVALS = (
    "TabPFN-2.5",
    "TabICLv2",
    "TA-TABPFN-3 (default)",
    "CAT (default)",
    "CAT (tuned + ensemble)",
)

# Each part is left out in turn on the first split of the folder with this name.
_STUDIED = "n1000"

_HELP = (
    f"give --tables_dir, a folder with {_SCORES} and the tables, or a folder of such "
    "folders, as docs/benchmark.md describes"
)


def grid_crps(cdf: Any, y: np.ndarray, targets: np.ndarray) -> float:
    """The mean CRPS as Izbicki's benchmark has it, from a density on 200 points.

    Args:
      cdf: from one value to P(Y ≤ value) for each query, [q].
      y, targets: the training labels, which set the grid, and the queries' labels.
    """
    margin = 0.05 * np.ptp(y)
    grid = np.linspace(y.min() - margin, y.max() + margin, 200)
    density = np.gradient(np.column_stack(list(map(cdf, grid))), grid, axis=1)
    below = integrate.cumulative_trapezoid(density, grid, initial=0)
    squares = (below / below[:, -1:] - (grid >= targets[:, None])) ** 2
    return integrate.trapezoid(squares, grid).mean()


def _crps(split: Split, without: tuple[str, ...] = ()) -> float:
    model = Ablated(without=without) if without else AdaptiveRegressor()
    found = model.fit(*split[:2]).predict_distribution(split.queries)
    return grid_crps(found.cdf, split.y, split.targets)


def _rmse(split: Split) -> float:
    means = AdaptiveRegressor().fit(*split[:2]).predict(split.queries)
    return metrics.root_mean_squared_error(split.targets, means)


def _probabilities(split: Split) -> np.ndarray:
    return AdaptiveClassifier().fit(*split[:2]).predict_proba(split.queries)


# Each metric of a `published.csv`, on one split. Lower is better.
_METRICS: dict[str, Any] = {
    "crps_grid200": _crps,
    "rmse": _rmse,
    "1-roc_auc": lambda s: (
        1 - metrics.roc_auc_score(s.targets, _probabilities(s)[:, 1])
    ),
    "log_loss": lambda s: metrics.log_loss(s.targets, _probabilities(s)),
}


def _method(metric: str, **given: Any) -> Method:
    return lambda split: {metric: _METRICS[metric](split, **given)}


def _scores(folder: Path) -> pd.DataFrame:
    """The published scores under the first metric that is given for each table."""
    table = pd.read_csv(folder / _SCORES)
    require(
        {"table", "method", "metric", "value"} <= set(table),
        f"{folder / _SCORES} lacks a column; it needs table, method, metric and value",
    )
    return table[table.metric == table.groupby("table").metric.transform("first")]


def folders(tables_dir: str | None) -> list[Path]:
    """The folders to score, once it is checked that they are whole."""
    require(tables_dir, f"the published suite needs its tables; {_HELP}")
    top = Path(tables_dir or "")
    found = [own for own in (top, *sorted(top.glob("*"))) if (own / _SCORES).is_file()]
    require(found, f"{top} has no {_SCORES}; {_HELP}")
    for folder in found:
        scores = _scores(folder)
        splits.check(folder, scores.table.unique(), _HELP)
        for metric in scores.metric.unique():
            require_choice("metric", metric, _METRICS)
    return found


def _ratios(work: str, name: str, ratios: pd.Series) -> Iterator[Measurement]:
    yield work, f"{name}: geometric mean", stats.gmean(ratios.dropna()), ""
    yield work, f"{name}: greatest", ratios.max(), ""


def _folder(jobs: Jobs, kind: str) -> Iterator[Measurement]:
    scores, ours = _scores(Path(jobs.folder)), pd.Series(dtype=float)
    for name, own in scores.groupby("table", sort=False):
        metric, count = own.metric.iloc[0], splits.count(jobs.folder, name)
        rows = list(
            jobs.scores(kind, splits.whole, {name: count}, {"ours": _method(metric)})
        )
        ours[name] = rows[0][2]
        yield from rows
        for row in own[own.method.isin(_RIVALS)].itertuples():
            yield f"{kind} {name}", f"published {row.method}: {metric}", row.value, ""
    theirs = scores.pivot(index="table", columns="method", values="value")
    for rival in (name for name in _RIVALS if name in theirs):
        yield from _ratios(kind, f"ours / {rival}", ours / theirs[rival])


def _parts(jobs: Jobs, kind: str) -> Iterator[Measurement]:
    """The CRPS without each part, over that of the whole model."""
    names = _scores(Path(jobs.folder)).table.unique()

    def first_splits(label: str, *without: str) -> pd.Series:
        methods = {label: _method("crps_grid200", without=without)}
        rows = jobs.scores(kind, splits.whole, dict.fromkeys(names, 1), methods)
        return pd.Series([row[2] for row in rows][::2])

    whole = first_splits("ours")
    studies = {part: [part] for part in PARTS}
    for values in ("label", "residual"):  # Heads of one family stand in for each other.
        studies[f"{values} heads"] = [p for p in PARTS if p.startswith(values)]
    for label, without in studies.items():
        ratios = first_splits(f"no {label}", *without) / whole
        yield from _ratios(f"{kind} parts", f"without {label} / ours", ratios)


def run(tables_dir: str, workdir: str | None = None) -> Iterator[Measurement]:
    """Our scores beside the published ones, for each folder."""
    for folder in folders(tables_dir):
        jobs, kind = Jobs(str(folder), workdir), folder.resolve().name
        yield from _folder(jobs, kind)
        yield from _parts(jobs, kind) if kind == _STUDIED else ()
