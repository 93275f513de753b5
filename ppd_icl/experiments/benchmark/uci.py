"""The adaptive estimator's held-out scores, what its parts are worth, and its time."""

import functools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import stats

from ppd_icl.estimators.adaptive import AdaptiveRegressor
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.experiments.ablation import Ablated
from ppd_icl.experiments.benchmark import peers, rivals, uci_tables
from ppd_icl.experiments.benchmark.rivals import LEVELS, Split
from ppd_icl.experiments.benchmark.timing import Measurement, interleaved, once
from ppd_icl.experiments.benchmark.uci_tables import SPLITS
from ppd_icl.support import files

Method = Callable[[Split], dict[str, float]]

_SMALL = "boston", "concrete", "energy", "yacht"


def _ours(estimator: Any, split: Split) -> dict[str, float]:
    found = estimator.fit(*split[:2]).predict_distribution(split.queries)
    quantiles = np.column_stack([found.quantile(level) for level in LEVELS])
    return rivals.scores(split.targets, quantiles, found.log_density(split.targets))


def _method(estimator: Any) -> Method:
    return functools.partial(_ours, estimator)


def _from_the_prior(_: str, name: str, index: int) -> Split:
    """200 rows and 256 queries from the paper's prior, of as many features as named."""
    rng, d = np.random.default_rng(100 + index), int(name)
    x = rng.standard_normal((456, d)) / d**0.5
    covariance = np.exp(-np.sum((x[:, None] - x) ** 2, 2) / (2 * 0.8**2))
    y = np.linalg.cholesky(covariance + 0.2**2 * np.eye(456)) @ rng.standard_normal(456)
    return Split(x[:200], y[:200], x[200:], y[200:])


class Jobs:
    """With a `workdir`, each result is kept there, and is not worked out again."""

    def __init__(self, folder: str, workdir: str | None) -> None:
        self.folder, self.workdir = folder, workdir

    def once(self, name: str, work: Callable[[], dict[str, float]]) -> dict[str, float]:
        path = files.at(self.workdir or "") / f"{name}.json"
        if self.workdir and path.exists():
            return json.loads(path.read_text())
        with warnings.catch_warnings(action="ignore"):
            found = work()
        if self.workdir:
            files.write_text(path, json.dumps(found))
        return found

    def scores(
        self,
        kind: str,
        make: Callable[[str, str, int], Split],
        splits: Mapping[str, int],
        methods: Mapping[str, Method],
    ) -> Iterator[Measurement]:
        def work(method: Method, name: str, index: int) -> dict[str, float]:
            return method(make(self.folder, name, index))

        for name, count in splits.items():
            for label, method in methods.items():
                table = pd.DataFrame(
                    self.once(
                        f"{kind}-{name}-{i}-{label}",
                        functools.partial(work, method, name, i),
                    )
                    for i in range(count)
                )
                for score, values in table.items():
                    quantity = f"{label}: {score}"
                    yield f"{kind} {name}", quantity, values.mean(), ""
                    yield f"{kind} {name}", f"{quantity}, s.e.", values.sem(), ""
        jax.clear_caches()  # Each live program holds memory maps, which run out.


def _times(split: Split) -> dict[str, float]:
    models = {"adaptive": AdaptiveRegressor(), "plain": PPDRegressor()}
    fits = {k: functools.partial(v.fit, *split[:2]) for k, v in models.items()}
    if len(split.y) > 4096:  # Once, since compilation is a smaller part of it.
        found = {f"{name}, cold": once(fit)[0] for name, fit in fits.items()}
        ask = functools.partial(models["adaptive"].predict, split.queries)
        return found | {"adaptive, its queries": once(ask)[0]}
    timed = interleaved(fits, 3 if len(split.y) < 1000 else 1)
    found = {name: each.seconds for name, each in timed.items()}
    return found | {"adaptive, compiling": timed["adaptive"].compile_seconds}


def _at_scale() -> dict[str, float]:
    """Two features, and a noise that grows along the first."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (101_024, 2))
    mean, sd = np.sin(x[:, 0]) * np.cos(x[:, 1]), 0.05 + 0.05 * x[:, 0]
    y, n = rng.normal(mean, sd), 100_000
    seconds, model = once(lambda: AdaptiveRegressor().fit(x[:n], y[:n]))
    asking, found = once(lambda: model.predict_distribution(x[n:]).log_density(y[n:]))
    gap = np.mean(stats.norm.logpdf(y, mean, sd)[n:] - found)
    return {"fit": seconds, "1,024 queries": asking, "log score − the truth's": gap}


def times(jobs: Jobs) -> Iterator[Measurement]:
    sizes = [("concrete", n) for n in (50, 299, 300)]
    whole = "boston", "concrete", "wine", "protein"
    for name, rows in (*sizes, *((name, 10**6) for name in whole)):
        split = uci_tables.whole(jobs.folder, name, 0)
        split = split._replace(X=split.X[:rows], y=split.y[:rows])
        work = f"{name} {len(split.y)}"
        found = jobs.once(f"time-{work}", functools.partial(_times, split))
        yield from ((f"fit of {work}", k, v, "s") for k, v in found.items())
    for name, value in jobs.once("scale", _at_scale).items():
        yield "100,000 rows", name, value, "nats" if "score" in name else "s"


def scores(jobs: Jobs) -> Iterator[Measurement]:
    adaptive = {"adaptive": _method(AdaptiveRegressor())}
    plain = {"plain": _method(PPDRegressor())}
    boosting = {"quantile_boosting": rivals.quantile_boosting}
    others = {"scikit_learn_gp": rivals.scikit_learn_gp} | boosting
    others |= {"ngboost": rivals.ngboost} if peers.is_installed("ngboost") else {}
    yield from jobs.scores("whole", uci_tables.whole, SPLITS, adaptive | others)
    thrice = dict.fromkeys(SPLITS, 3)
    yield from jobs.scores("holes", uci_tables.with_holes, thrice, adaptive | boosting)
    less = {
        f"no_{part}": _method(Ablated(**{part: False}))  # type: ignore[arg-type]
        for part in ("averaging", "members", "attention")
    }
    every = adaptive | plain | less
    for rows in (10, 20, 50):
        few = functools.partial(uci_tables.few, rows)
        methods = every if rows == 20 else adaptive | plain
        yield from jobs.scores(f"{rows}_rows", few, dict.fromkeys(SPLITS, 5), methods)
    yield from jobs.scores("parts", uci_tables.whole, dict.fromkeys(_SMALL, 2), every)
    widths = dict.fromkeys(("2", "4", "8"), 10)
    yield from jobs.scores("prior", _from_the_prior, widths, adaptive | plain)


def run(folder: str, workdir: str | None = None) -> Iterator[Measurement]:
    jobs = Jobs(folder, workdir)
    yield from times(jobs)
    yield from scores(jobs)
