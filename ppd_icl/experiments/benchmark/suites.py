"""Runs the suites, and gathers their rows."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pandas as pd

from ppd_icl.errors import require, require_choice
from ppd_icl.experiments.benchmark import (
    accelerator,
    accuracy,
    certificate,
    classes,
    fit,
    kriging,
    large,
    predict,
    published,
    scale,
    tables,
    train,
    uci,
)
from ppd_icl.experiments.benchmark.timing import Measurement, in_fresh_process
from ppd_icl.support import files

SUITES: dict[str, Callable[..., Iterable[Measurement]]] = {
    "predict": predict.run,
    "fit": fit.run,
    "train": functools.partial(in_fresh_process, train.run),
    "scale": scale.run,
    "accuracy": functools.partial(in_fresh_process, accuracy.run),
    "classes": functools.partial(in_fresh_process, classes.run),
    "large": large.run,
    "accelerator": accelerator.run,
    "uci": functools.partial(in_fresh_process, uci.run),
    "published": functools.partial(in_fresh_process, published.run),
    "tables": functools.partial(in_fresh_process, tables.run),
    "certificate": functools.partial(in_fresh_process, certificate.run),
}


def run(
    names: Sequence[str],
    heaton_dir: str | None = None,
    walker_dir: str | None = None,
    jura_dir: str | None = None,
    uci_dir: str | None = None,
    workdir: str | None = None,
    tables_dir: str | None = None,
) -> pd.DataFrame:
    require(names, f"no suite was named; use {', '.join(SUITES)}")
    for name in names:
        require_choice("suite", name, SUITES)
    large.check(heaton_dir, walker_dir)
    suites = SUITES | {"large": functools.partial(large.run, heaton_dir, walker_dir)}
    suites["accuracy"] = functools.partial(SUITES["accuracy"], walker_dir, jura_dir)
    require(
        not jura_dir or (Path(jura_dir) / "jura.csv").is_file(),
        f"{jura_dir} has no jura.csv; {kriging.JURA_HELP}",
    )
    if "uci" in names:
        uci.check(uci_dir)
    if "published" in names:
        published.folders(tables_dir)
    if workdir and {"uci", "published"} & set(names):
        files.claim_folder(workdir, "benchmark")
    suites["uci"] = functools.partial(SUITES["uci"], uci_dir, workdir)
    suites["published"] = functools.partial(SUITES["published"], tables_dir, workdir)
    rows = []
    for name in names:
        for work, quantity, value, unit in suites[name]():
            logging.getLogger("ppd_icl").info(f"{work}: {quantity}: {value:.3g} {unit}")
            rows.append((name, work, quantity, float(f"{value:.4g}"), unit))
    return pd.DataFrame(rows, columns=["suite", "work", "quantity", "value", "unit"])
