"""The adaptive model of a table: an encoder, and an ensemble that has read its rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from ppd_icl.distributions import Normal
from ppd_icl.errors import require
from ppd_icl.fit import maximize
from ppd_icl.gp.neighbors import Search
from ppd_icl.predictor import diagnostics, runner
from ppd_icl.predictor.adaptive import ensemble, findings
from ppd_icl.predictor.adaptive.encoder import COLUMNS, Encoder, Queries, Tokenizer
from ppd_icl.predictor.adaptive.ensemble import Ensemble, Params
from ppd_icl.predictor.adaptive.fit import Parts, fit
from ppd_icl.predictor.adaptive.histogram import Histogram
from ppd_icl.predictor.adaptive.members import EXTRA
from ppd_icl.predictor.model import NEIGHBORS, Spec, TableModel
from ppd_icl.predictor.predictive import Predictive, integrated
from ppd_icl.support import sharding
from ppd_icl.tables.table import Table
from ppd_icl.tables.units import is_constant

# With more rows than these, each query attends to its neighbours only.
DENSE_ROWS = 4096

# This model's name among those that `validate` scores.
NAME = "adaptive"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AdaptiveSpec(Spec):
    """What is asked of the adaptive model.

    Attributes:
      parts: its members, its heads and its other steps.
      random_state: gives the seed of its draws.
    """

    parts: Parts
    random_state: int | np.random.RandomState | None

    def check_columns(self, columns: dict[str, NDArray]) -> None:
        words = {"noise_sd": "error bars", "censored": "censored labels"}
        require(
            not columns,
            "the adaptive estimator takes no "
            f"{' or '.join(words.get(k, k) for k in columns)}; use the plain one",
        )


def _encoder(table: Table, seed: int, neighbors: int | None) -> Encoder:
    """A table with neighbours may have millions of rows, so it gets little padding."""
    categories = list(table.features.schema.levels)
    return Encoder(table.x, table.y, categories, seed, 8 if neighbors else COLUMNS)


def _from_features(tokenizer: Tokenizer, model: Ensemble, x: Array) -> Histogram:
    return model(tokenizer(x))


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptiveModel(TableModel):
    """A few pooled members, a spread, and heads whose values are bins.

    Attributes:
      spec: its `neighbors` are those in use.
      seed: of the draws of hyperparameters and of missing cells.
      params: all that the fit found.
    """

    spec: AdaptiveSpec
    seed: int
    params: Params

    takes_missing: ClassVar[bool] = True

    @classmethod
    def fit(cls, spec: AdaptiveSpec, table: Table, earlier: Self | None = None) -> Self:
        n, count = len(table.y), spec.neighbors
        spec.check_columns(table.columns)
        require(
            table.y.ndim == 1,
            "the adaptive estimator takes one target; fit one for each",
        )
        require(n > 1, "one row (1 sample) is too few to fit; add rows")
        if count is None or count >= n - 1:
            count = NEIGHBORS if n > DENSE_ROWS else None
        diagnostics.warn_if_constant(is_constant(table.y))
        diagnostics.warn_if_far_out(table)
        seed = int(check_random_state(spec.random_state).randint(2**31))
        encoder = _encoder(table, seed, count)
        if count:
            diagnostics.warn_if_crowded(table.x, count)
            # Without its copies, the table may have too few rows.
            count = min(count, len(encoder.rows.views) - 1)
        parts = dataclasses.replace(spec.parts, neighbors=count)
        with maximize.fitting(runner.one_device(), True, len(parts.members) + 1) as bar:
            found = fit(parts, encoder.rows, seed, bar.update)
        model = cls.read(spec, table, seed, found.params)
        vars(model).update(encoder=encoder, ensemble=found)
        return model

    @classmethod
    def read(cls, spec: AdaptiveSpec, table: Table, seed: int, params: Params) -> Self:
        """The model that an earlier `fit` of this table found, with no new search."""
        spec = dataclasses.replace(spec, neighbors=params.neighbors)
        return cls(spec, table, seed, params)

    @functools.cached_property
    def encoder(self) -> Encoder:
        """Turns the table and its queries into tokens."""
        return _encoder(self.table, self.seed, self.spec.neighbors)

    @functools.cached_property
    def ensemble(self) -> Ensemble:
        """The members and the heads, which have read the rows."""
        with sharding.working(np.float64, runner.one_device()):
            return ensemble.read(self.params, self.encoder.rows)

    @functools.cached_property
    def _searches(self) -> dict[str, Search]:
        views, members = self.encoder.rows.views, self.params.members
        return {
            name: Search(own.tokens(views, np.zeros((1, EXTRA))), own.gp().kernel)
            for name, own in (members.items() if self.spec.neighbors else ())
        }

    def _histogram(self, x: NDArray, advance: runner.Advance) -> Histogram:
        searches, count = self._searches, self.spec.neighbors or 0

        def prepare(x: NDArray) -> tuple[Queries, dict[str, NDArray] | None]:
            """A chunk's tokens; and by member, the rows nearest to each way."""
            queries, near = self.encoder.queries(x), {}
            views = queries.views.reshape(-1, *queries.views.shape[2:])
            for name, search in searches.items():
                tokens = self.params.members[name].tokens(views, np.zeros((1, EXTRA)))
                near[name] = search(tokens, count).reshape(len(x), -1, count)
            return queries, near or None

        # Queries that lack a number go by themselves, since each takes many ways.
        has_holes, rows = self.encoder.has_holes(x), len(self.params.kept)
        parts = [
            runner.run(self.ensemble, (own,), rows, prepare=prepare, advance=advance)
            for own in filter(len, (x[~has_holes], x[has_holes]))
        ]
        order = np.argsort(np.argsort(has_holes, kind="stable"))
        return jax.tree.map(lambda *a: np.concatenate(a)[order], *parts)

    def _edges(self) -> NDArray | None:
        """The bins' edges: by default the labels' range, and as much on each side."""
        target, scale = self.spec.target, self.encoder.rows.scale
        if not target.bins:
            return None
        low, high = scale.low - scale.span, scale.low + 2 * scale.span
        if self.table.y.min() >= 0:  # A bin lacks its lower edge, and must hold a 0.
            low = max(low, -1e-9 * scale.span * (scale.low == 0))
        low, high = (low, high) if target.bin_range is None else target.bin_range
        return np.linspace(low, high, target.bins + 1)

    def _predictive(self, found: Histogram) -> Predictive:
        answered, counts = np.isfinite(found.mean), self.ensemble.counts()
        depth, layers = (np.full(len(answered), count) for count in counts)
        binned = integrated(found, self._edges())
        return Predictive.unbounded(found, False, answered, depth, layers, True, binned)

    def predict(
        self, x: NDArray, advance: runner.Advance = runner.unwatched, **columns: NDArray
    ) -> Predictive:
        return self._predictive(self._histogram(x, advance))

    def _left_out(self) -> tuple[Histogram, NDArray]:
        """The distribution of each kept row, given the others; and its label."""
        y = self.encoder.rows.labels.y[self.params.kept]
        rows = self.ensemble.heads.own(len(y))
        return runner.run(self.ensemble.left_out, rows, len(y)), y

    @functools.cached_property
    def findings(self) -> findings.Findings:
        """The members' weights, and how the rows fare when each is left out."""
        return findings.of(self.ensemble, *self._left_out())

    def describe(self) -> list[str]:
        return findings.in_words(self.findings, self.ensemble, self.encoder)

    def held_out(self) -> tuple[pd.DataFrame, str]:
        found, y = self._left_out()
        summary = self._predictive(found).summary()
        return summary.assign(observed=y), "each row left out in turn"

    def scored(self) -> dict[str, TableModel]:
        return {NAME: self}

    @property
    def _size_of_an_answer(self) -> int:
        return max(super()._size_of_an_answer, 1024)  # About what a `Histogram` holds.

    def _function(self, dtype: np.dtype) -> tuple[Callable[[Array], Histogram], bool]:
        parts = sharding.cast((self.encoder.features, self.ensemble), dtype)
        return Partial(_from_features, *jax.device_put(parts)), True

    def _moments(self, x: NDArray) -> Normal:
        found = self._histogram(x, runner.unwatched)
        return Normal(found.mean, found.variance)
