"""Attention to neighbours: a million rows, and two public spatial benchmarks."""

import functools
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from sklearn.neighbors import KNeighborsRegressor

from ppd_icl.errors import require
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.experiments.benchmark import peers, timing
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.experiments.walker import WALKER_HELP, walker_sample, walker_truth
from ppd_icl.launch import query_file, reports
from ppd_icl.tables.observations import read_training

HEATON_HELP = (
    "write the satellite table of github.com/finnlindgren/heatoncomparison to "
    "heaton_train.csv and heaton_test.csv (columns lon, lat, temp), and give their "
    "folder as --heaton_dir"
)

logger = logging.getLogger("ppd_icl")


def _scores(
    work: str, mean: Any, sd: Any, y: Any, level: float = 0.95
) -> Iterator[Measurement]:
    z, reach = (y - mean) / sd, stats.norm.ppf(0.5 + level / 2)
    crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    interval = 2 * sd * (reach + np.maximum(abs(z) - reach, 0) / (1 - level))
    yield work, "MAE", np.mean(abs(y - mean)), ""
    yield work, "RMSE", np.mean((y - mean) ** 2) ** 0.5, ""
    yield work, "CRPS", np.mean(crps), ""
    yield work, f"{level:.0%} interval score", np.mean(interval), ""
    yield work, f"{level:.0%} coverage", np.mean(abs(z) <= reach), ""


def _gpboost(X: NDArray, y: NDArray, queries: NDArray) -> tuple[NDArray, NDArray]:
    """Vecchia's approximation, with 20 neighbours to fit and 64 to predict."""
    import gpboost

    model = gpboost.GPModel(
        gp_coords=X, cov_function="exponential", gp_approx="vecchia", num_neighbors=20
    )
    model.fit(y=y, X=np.ones((len(y), 1)))
    model.set_prediction_data(num_neighbors_pred=64)
    found = model.predict(
        gp_coords_pred=queries, X_pred=np.ones((len(queries), 1)), predict_var=True
    )
    return found["mu"], found["var"] ** 0.5


def _heaton(folder: Path, scratch: Path) -> Iterator[Measurement]:
    train, test = (folder / f"heaton_{part}.csv" for part in ("train", "test"))
    saved, output, work = scratch / "model.json", scratch / "out.csv", "satellite"
    flags = {"data": train, "target": "temp", "queries": test, "kernel": "matern12"}
    flags |= {"output": output, "save": saved}
    command = [sys.executable, "-m", "ppd_icl.launch.predict"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(scratch / "cache")}
    seconds, _ = timing.once(
        lambda: subprocess.run(command, env=cold, check=True).returncode
    )
    (queries, y), found = read_training(test, "temp"), pd.read_csv(output)
    yield work, "the whole command, with nothing compiled", seconds, "s"
    yield work, "converged", found.converged.mean(), ""
    yield work, "the saved model", saved.stat().st_size / 2**20, "MiB"
    yield from _scores(work, found["mean"], found.sd, y)
    yield from timing.in_fresh_process(_beside, work, saved, queries, y)


def _beside(
    work: str, saved: Path, queries: pd.DataFrame, y: Any
) -> Iterator[Measurement]:
    for m in (16, 32, 128):
        model = PPDRegressor.load(saved, neighbors=m)
        yield from _scores(
            f"{work}, m = {m}", *model.predict(queries, return_std=True), y
        )  # type: ignore[call-arg]
    if peers.is_installed("gpboost"):
        inputs = model.X_train_, model.y_train_, queries.to_numpy()
        seconds, answer = timing.once(functools.partial(_gpboost, *inputs))
        yield f"{work}, GPBoost", "fit and predict", seconds, "s"
        yield from _scores(f"{work}, GPBoost", answer[0], answer[1], y)


def _walker(folder: Path) -> Iterator[Measurement]:
    (X, y), work = walker_truth(folder), "Walker Lake, 70,000 rows"
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [70_000])
    rows, queries, truth = (X.iloc[train], y.iloc[train]), X.iloc[test], y.iloc[test]
    for kernel in ("matern12", "rbf"):
        model = PPDRegressor(kernel=kernel, neighbors=64).fit(*rows)
        mean, sd = model.predict(queries, return_std=True)
        yield from _scores(f"{work}, {kernel}", mean, sd, truth, 0.9)
    nearest = KNeighborsRegressor(4).fit(*rows).predict(queries)
    yield (
        f"{work}, mean of the 4 nearest",
        "RMSE",
        np.mean((nearest - truth) ** 2) ** 0.5,
        "",
    )


def _field(x: NDArray) -> Any:
    """Waves from 0.01 to 1 of the square in length, with variance 1 in all."""
    rng = np.random.default_rng(0)
    waves = rng.standard_normal((48, 2)) * np.geomspace(4, 400, 48)[:, None]
    sizes = np.linalg.norm(waves, axis=1) ** -0.5
    sizes *= (2 / np.sum(sizes**2)) ** 0.5
    return sum(
        a * np.cos(x @ w + i) for i, (a, w) in enumerate(zip(sizes, waves, strict=True))
    )


def _write_table(path: Path, n: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    x = rng.random((n, 2)).round(7)
    y = (_field(x) + 0.1 * rng.standard_normal(n)).round(5)
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y}).to_csv(path, index=False)


def _file_to_file(data: Path, queries: Path, output: Path) -> tuple[float, float]:
    """What `predict` does, with nothing given; its seconds and the peak of memory."""

    def work() -> None:
        fitted = PPDRegressor(neighbors=64).fit(*read_training(data, "y"))
        request = reports.Request(output=output)
        reports.write_predictions(
            fitted.model_, query_file.QueryFile(queries, ["a", "b"]), request
        )

    return timing.once(work)[0], timing.peak_mib()


def _million(scratch: Path) -> Iterator[Measurement]:
    paths, times = [scratch / f"{name}.csv" for name in ("data", "queries", "out")], []
    _write_table(paths[1], 10**5, 0)
    for n in (10**6, 10**5):
        _write_table(paths[0], n, 1)
        seconds, memory = timing.in_fresh_process(_file_to_file, *paths)
        found, work = pd.read_csv(paths[2]), f"{n:,} rows, 100,000 queries"
        times.append(seconds)
        yield work, "file to file, fit included", seconds, "s"
        yield work, "peak memory", memory, "MiB"
        yield work, "converged", found.converged.mean(), ""
        yield from _scores(work, found["mean"], found.sd, found.y)
    yield "10⁶ rows against 10⁵", "time", times[0] / times[1], ""


def check(heaton_dir: str | None, walker_dir: str | None) -> None:
    """Refuses a wrong folder before the minutes that come first."""
    if walker_dir:
        walker_sample(walker_dir)
    for name in ("heaton_train.csv", "heaton_test.csv") if heaton_dir else ():
        require(
            (Path(heaton_dir or "") / name).is_file(),
            f"{heaton_dir} has no {name}; {HEATON_HELP}",
        )


def run(
    heaton_dir: str | None = None, walker_dir: str | None = None
) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as scratch:
        yield from _million(Path(scratch))
        if heaton_dir:
            yield from _heaton(Path(heaton_dir), Path(scratch))
        else:
            logger.info(f"the satellite table is left out: {HEATON_HELP}")
    if walker_dir:
        yield from timing.in_fresh_process(_walker, Path(walker_dir))
    else:
        logger.info(f"Walker Lake is left out: {WALKER_HELP}")
