"""Runs the suites, and gathers their rows."""

import logging
from collections.abc import Sequence

import pandas as pd

from ppd_icl.errors import require, require_choice
from ppd_icl.experiments.benchmark import accuracy, certificate, predict, scale, train

SUITES = {
    "predict": predict.run,
    "train": train.run,
    "scale": scale.run,
    "accuracy": accuracy.run,
    "certificate": certificate.run,
}


def run(names: Sequence[str]) -> pd.DataFrame:
    require(names, f"no suite was named; use {', '.join(SUITES)}")
    for name in names:
        require_choice("suite", name, SUITES)
    rows = []
    for name in names:
        for work, quantity, value, unit in SUITES[name]():
            logging.getLogger("ppd_icl").info(f"{work}: {quantity}: {value:.3g} {unit}")
            rows.append((name, work, quantity, float(f"{value:.4g}"), unit))
    return pd.DataFrame(rows, columns=["suite", "work", "quantity", "value", "unit"])
