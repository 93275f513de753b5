"""A seeded search for an answer that is certified and wrong."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.errors import DivergenceError, InputError, require
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.experiments.benchmark import long_double
from ppd_icl.experiments.benchmark.long_double import Hyperparameters
from ppd_icl.experiments.benchmark.timing import Measurement

# Compiling takes most of the time, so the problems of a family share their shapes.
FAMILIES, PROBLEMS, QUERIES = 144, 15, 32

_METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "auto, float32": {"precision": "float32"},
    "newton_schulz": {"construction": "newton_schulz"},
    "newton_schulz, float32": {"construction": "newton_schulz", "precision": "float32"},
    "newton_schulz, depth 14": {"construction": "newton_schulz", "depth": 14},
    "conjugate_gradient": {"construction": "conjugate_gradient"},
    "jacobi, depth 256": {"construction": "jacobi", "depth": 256},
    "momentum, depth 512": {"construction": "momentum", "depth": 512},
    "richardson, depth 128": {"construction": "richardson", "depth": 128},
    "mixture, depth 128": {"construction": "mixture", "depth": 128},
    "exact": {"exact": True},
    "exact, float32": {"exact": True, "precision": "float32"},
}


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _features(rng: np.random.Generator, n: int, d: int) -> tuple[NDArray, NDArray]:
    """Rows scattered, on a grid, repeated or clustered; queries near them and far."""
    x = rng.uniform(-1, 1, (n, d))
    grid = np.linspace(-1, 1, n)[:, None] if d == 1 else np.round(4 * x) / 4
    repeated = x[rng.integers(0, n // 5 + 1, n)]
    x = [x, grid, repeated, repeated + 0.01 * x][rng.integers(4)]
    spreads = np.resize([1, 1, 1.5, 4, 1e-4], (QUERIES, 1))
    queries = spreads * rng.uniform(-1, 1, (QUERIES, d))
    queries[:6] = x[rng.integers(0, n, 6)]
    return x, queries


def _labels(rng: np.random.Generator, x: NDArray, setting: Hyperparameters) -> NDArray:
    """Labels that suit the GP; or scaled, rough or with an outlier, up to 1,000 α."""
    slopes = rng.standard_normal(x.shape[1]) / setting.lengthscale
    f = (
        x @ slopes
        if setting.kernel.startswith("lin")
        else np.sin(x @ slopes + rng.normal())
    )
    y = setting.amplitude * f + setting.noise * rng.standard_normal(len(x))
    size = setting.amplitude * _log_uniform(rng, 0.01, 1000)
    rough = size * np.cos(np.arange(len(x)) ** 2.0)
    return [y, y, size * f, y + size * (np.arange(len(x)) == 0), rough][rng.integers(5)]


def family(seed: int, problems: int = PROBLEMS) -> Iterator[pd.DataFrame]:
    """Each problem's answers: their true `error`, its `bound`, and `certified`."""
    rng, method = np.random.default_rng(seed), list(_METHODS)[seed % len(_METHODS)]
    kernel = str(rng.choice(["rbf", "rbf", "matern32", "matern52", "linear"]))
    n = rng.choice([3, 20, 60, 150, 300])
    d = rng.choice([1, 2, 5])
    bins = rng.choice([64, 1024])
    for _ in range(problems):
        amplitude = _log_uniform(rng, 0.1, 10)
        noise = amplitude * _log_uniform(rng, 1e-5, 1)
        setting = Hyperparameters(kernel, _log_uniform(rng, 0.05, 5), amplitude, noise)
        x, queries = _features(rng, int(n), int(d))
        y, settings = _labels(rng, x, setting), [setting]
        latent, log, binned, tight = rng.random(4) < [0.3, 0.2, 0.2, 0.15]
        log &= abs(y).max() < 20
        y = np.exp(y) if log else y
        options: dict[str, Any] = setting._asdict() | _METHODS[method]
        options |= {
            "prior_mean": 0.0,
            "latent": latent,
            "tolerance": 1e-4 if tight else 0.01,
        }
        options |= {
            "target_transform": "log" if log else None,
            "bins": int(bins) if binned else None,
        }
        if method.startswith("mix"):
            noises = [noise, noise * (1 + 1 / n**0.5)]
            options |= {
                "mixture_lengthscales": [setting.lengthscale],
                "mixture_noises": noises,
            }
            settings = [setting._replace(noise=each) for each in noises]
        with warnings.catch_warnings(action="ignore"):
            mean, variance = long_double.moments(settings, x, y, queries, latent, log)
            table = {
                "error": np.inf,
                "bound": np.inf,
                "certified": np.zeros(QUERIES, bool),
            }
            with contextlib.suppress(
                InputError, DivergenceError
            ):  # A refusal is no lie.
                found = PPDRegressor(**options).fit(x, y).predict_distribution(queries)
                shift = abs(found.mean - mean) / np.sqrt(variance)
                error = np.maximum(shift, abs(found.sd**2 / variance - 1)).astype(float)
                table = {
                    "error": error,
                    "bound": found.error,
                    "certified": found.certified,
                }
        facts = {"method": method, "seed": seed, "tolerance": options["tolerance"]}
        yield pd.DataFrame(table | facts).assign(noise=noise / amplitude, binned=binned)


def search(seeds: Iterable[int], problems: int = PROBLEMS) -> pd.DataFrame:
    require(long_double.IS_PRECISE, "the oracle needs a long double; run it on Linux")
    tables: list[pd.DataFrame] = []
    for index, seed in enumerate(seeds, 1):
        tables += family(seed, problems)
        if index % 24 == 0:  # Live programs would exhaust the process's memory maps.
            jax.clear_caches()
    return pd.concat(tables, ignore_index=True)


def summarize(work: str, answers: pd.DataFrame) -> Iterator[Measurement]:
    certified, is_right = answers[answers.certified], answers.error <= answers.tolerance
    yield work, "problems", len(answers) / QUERIES, ""
    yield work, "certified and wrong", (answers.certified & ~is_right).sum(), "answers"
    yield (
        work,
        "worst certified error / tolerance",
        (certified.error / certified.tolerance).max(),
        "",
    )
    yield work, "share right", is_right.mean(), ""
    yield work, "share certified", answers.certified.mean(), ""


def run() -> Iterator[Measurement]:
    answers = search(range(FAMILIES))
    yield from summarize("all", answers)
    for method, rows in answers.groupby("method", sort=False):
        yield from summarize(str(method), rows)
    usual = answers.query("method == 'default' and noise >= 1e-3 and not binned")
    yield from summarize("default, no bins, noise from 0.001", usual)
