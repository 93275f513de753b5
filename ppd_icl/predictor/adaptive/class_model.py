"""The adaptive model of a table whose labels are classes."""

import dataclasses
import functools

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.histogram import Histogram
from ppd_icl.predictor import runner
from ppd_icl.predictor.adaptive import classes, findings
from ppd_icl.predictor.adaptive.candidates import Parts
from ppd_icl.predictor.adaptive.classes import ClassEnsemble, ClassParams
from ppd_icl.predictor.adaptive.encoder import Rows
from ppd_icl.predictor.adaptive.model import AdaptiveModel
from ppd_icl.predictor.adaptive.settings import LOGISTIC
from ppd_icl.predictor.predictive import class_summary
from ppd_icl.tables.table import Table

# One member is fitted to one-hot labels, and the rest are logistic.
PARTS = Parts(members=("stepped",), averaging=False)


@dataclasses.dataclass(frozen=True, eq=False)
class ClassModel(AdaptiveModel):
    """An `AdaptiveModel` whose labels and bins are places among the table's classes."""

    PARAMS, MORE_MEMBERS = ClassParams, len(LOGISTIC)

    @staticmethod
    def _fitted(
        parts: Parts, rows: Rows, table: Table, seed: int, advance: runner.Advance
    ) -> ClassEnsemble:
        assert table.classes is not None
        return classes.fit(parts, rows, len(table.classes), advance)

    def _read(self) -> ClassEnsemble:
        return classes.read(self.params, self.encoder.rows)

    def _edges(self) -> NDArray:
        return np.arange(len(self.params.shares) + 1) - 0.5

    def _explained(self, x: NDArray) -> NDArray:
        return self._histogram(x, runner.unwatched).masses

    def _left_out(self) -> tuple[Histogram, NDArray]:
        p = self.ensemble.probabilities(self.params.left_out)
        return Histogram.of_classes(p), self.encoder.rows.labels.y[self.params.kept]

    @functools.cached_property
    def members(self) -> pd.DataFrame:
        return findings.weights(self.params.pool)

    def describe(self) -> list[str]:
        found, y = self._left_out()
        scores = class_summary(found.masses, y)
        return findings.of_classes(self.params, self.encoder, self.table, scores)

    def held_out(self) -> tuple[pd.DataFrame, str]:
        found, y = self._left_out()
        return class_summary(found.masses, y), "each row left out in turn"
