"""The adaptive model of a table: an encoder, and an ensemble that has read its rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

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
from ppd_icl.histogram import Histogram
from ppd_icl.predictor import diagnostics, explanation, runner
from ppd_icl.predictor.adaptive import attention, blocks, ensemble, findings, seasons
from ppd_icl.predictor.adaptive.candidates import Parts
from ppd_icl.predictor.adaptive.encoder import (
    COLUMNS,
    Encoder,
    Queries,
    Rows,
    Tokenizer,
)
from ppd_icl.predictor.adaptive.ensemble import Ensemble, Params
from ppd_icl.predictor.adaptive.fit import fit
from ppd_icl.predictor.adaptive.seasons import Season
from ppd_icl.predictor.explanation import Explanation
from ppd_icl.predictor.model import NEIGHBORS, Spec, TableModel
from ppd_icl.predictor.predictive import Predictive, integrated
from ppd_icl.support import sharding
from ppd_icl.tables.schema import DATE, ZONED
from ppd_icl.tables.table import Table
from ppd_icl.tables.units import is_constant

# With more rows than these, a query attends to a block of them, or to its neighbours.
DENSE_ROWS = blocks.SIZES[0]

# With at most so many features, a few neighbours say nearly all that a block would.
_FEW_FEATURES = 3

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

    def check_explain(self) -> None:
        pass

    def check_columns(self, columns: dict[str, NDArray]) -> None:
        words = {"noise_sd": "error bars", "censored": "censored labels"}
        require(
            not columns,
            "the adaptive estimator takes no "
            f"{' or '.join(words.get(k, k) for k in columns)}; use the plain one",
        )


def _dates(table: Table) -> list[int]:
    kinds = table.features.schema.kinds
    return [i for i, kind in enumerate(kinds) if kind in (DATE, ZONED)]


def _encoder(
    table: Table, seed: int, cycles: tuple[Season, ...], neighbors: int | None
) -> Encoder:
    """A table that is not read whole may be huge, so it gets little padding."""
    categories = list(table.features.schema.levels)
    unit = 8 if neighbors or len(table.y) > DENSE_ROWS else COLUMNS
    classes, dates = 0 if table.classes is None else len(table.classes), _dates(table)
    return Encoder(table.x, table.y, categories, seed, unit, (*dates,), cycles, classes)


def _with_reach(parts: Parts, rows: Rows, members: int, neighbors: int | None) -> Parts:
    """The parts, with the rows that a query attends to: all, a block, or neighbours."""
    n = len(rows.views)  # Without its copies, the table may have fewer rows.
    if neighbors:
        return dataclasses.replace(parts, neighbors=min(neighbors, n - 1))
    if n <= DENSE_ROWS:
        return parts
    size = blocks.size_for(n, members)
    if size and rows.features > _FEW_FEATURES:
        return dataclasses.replace(parts, block=size)
    return dataclasses.replace(parts, neighbors=NEIGHBORS)


def _from_features(tokenizer: Tokenizer, model: Ensemble, x: Array) -> Histogram:
    return model(tokenizer(x))


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptiveModel(TableModel):
    """A few pooled members, a spread, and heads whose values are bins.

    Attributes:
      spec: its `neighbors` are those in use.
      seed: of the draws of hyperparameters and of missing cells.
      seasons: the cycles of its dates.
      params: all that the fit found, of the class `PARAMS`.
      MORE_MEMBERS: how many members the fit adds to those of the spec's parts.
    """

    spec: AdaptiveSpec
    seed: int
    seasons: tuple[Season, ...]
    params: Any

    takes_missing: ClassVar[bool] = True
    PARAMS: ClassVar[type] = Params
    MORE_MEMBERS: ClassVar[int] = 0

    @staticmethod
    def _fitted(
        parts: Parts, rows: Rows, table: Table, seed: int, advance: runner.Advance
    ) -> Any:
        """The ensemble of the table's rows, whose `params` are what was fitted."""
        diagnostics.warn_if_constant(is_constant(table.y))
        diagnostics.warn_if_far_out(table)
        return fit(parts, rows, seed, advance)

    def _read(self) -> Any:
        return ensemble.read(self.params, self.encoder.rows)

    @classmethod
    def fit(cls, spec: AdaptiveSpec, table: Table, earlier: Self | None = None) -> Self:
        n, count = len(table.y), spec.neighbors
        spec.check_columns(table.columns)
        require(
            table.y.ndim == 1,
            "the adaptive estimator takes one target; fit one for each",
        )
        require(n > 1, "one row (1 sample) is too few to fit; add rows")
        count = count if count and count < n - 1 else None
        seed = int(check_random_state(spec.random_state).randint(2**31))
        cycles = seasons.of(table.x, _dates(table))
        encoder = _encoder(table, seed, cycles, count)
        members = len(spec.parts.names(encoder.rows)) + cls.MORE_MEMBERS
        parts = _with_reach(spec.parts, encoder.rows, members, count)
        if parts.neighbors:
            diagnostics.warn_if_crowded(table.x, parts.neighbors)
        with maximize.fitting(runner.one_device(), True, members + 1) as bar:
            found = cls._fitted(parts, encoder.rows, table, seed, bar.update)
        model = cls.read(spec, table, seed, cycles, found.params)
        vars(model).update(encoder=encoder, ensemble=found)
        return model

    @classmethod
    def read(
        cls,
        spec: AdaptiveSpec,
        table: Table,
        seed: int,
        cycles: tuple[Season, ...],
        params: Any,
    ) -> Self:
        """The model that an earlier `fit` of this table found, with no new search."""
        spec = dataclasses.replace(spec, neighbors=params.neighbors)
        return cls(spec, table, seed, cycles, params)

    @functools.cached_property
    def encoder(self) -> Encoder:
        """Turns the table and its queries into tokens."""
        return _encoder(self.table, self.seed, self.seasons, self.spec.neighbors)

    @functools.cached_property
    def ensemble(self) -> Any:
        """The pytree from queries to their `Histogram`, which has read the rows."""
        with sharding.working(np.float64, runner.one_device()):
            return self._read()

    @functools.cached_property
    def _searches(self) -> dict[str, Search]:
        views, members = self.encoder.rows.views, self.params.members
        return {
            name: Search(own.tokens(views), own.gp().kernel)
            for name, own in (members.items() if self.spec.neighbors else ())
        }

    def _prepared(self, x: NDArray) -> tuple[Queries, dict[str, NDArray] | None]:
        """A chunk's tokens; and by member, any rows that are nearest to each way."""
        queries, near, count = self.encoder.queries(x), {}, self.spec.neighbors or 0
        views = queries.views.reshape(-1, *queries.views.shape[2:])
        for name, search in self._searches.items():
            tokens = self.params.members[name].tokens(views)
            near[name] = search(tokens, count).reshape(len(x), -1, count)
        return queries, near or None

    def _run(
        self, function: Callable, x: NDArray, advance: runner.Advance = runner.unwatched
    ) -> Any:
        """`function(queries, near)` for the features x, a chunk at a time."""
        _ = self._searches  # Once, and not in each thread.
        # Queries that lack a number go by themselves, since each takes many ways.
        has_holes, rows = self.encoder.has_holes(x), len(self.params.kept)
        parts = [
            runner.run(function, (own,), rows, prepare=self._prepared, advance=advance)
            for own in filter(len, (x[~has_holes], x[has_holes]))
        ]
        order = np.argsort(np.argsort(has_holes, kind="stable"))
        return jax.tree.map(lambda *a: np.concatenate(a)[order], *parts)

    def _histogram(self, x: NDArray, advance: runner.Advance) -> Histogram:
        return self._run(self.ensemble, x, advance)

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
    def members(self) -> pd.DataFrame:
        """A row for each member, with its `weight` and what all of them share."""
        tails = self.params.weights[0]
        shared = {"bend": self.ensemble.warp.bend, "tail": tails[0] / tails.sum()}
        return findings.weights(self.params.pool).assign(**shared)

    @functools.cached_property
    def coverage(self) -> float:
        """The share of the rows inside their 90% interval, when each is left out."""
        return findings.coverage(*self._left_out())

    def describe(self) -> list[str]:
        own = self.ensemble, self.encoder, self.table
        return findings.of_numbers(*own, *self._left_out())

    def _explained(self, x: NDArray) -> NDArray:
        """The numbers that `explain` splits among the features, [q, k]."""
        return self._histogram(x, runner.unwatched).mean[:, None]

    @functools.cached_property
    def importances(self) -> NDArray:
        """How much the answers depend on each feature. They sum to 1."""
        return explanation.importances(self._explained, self.table.x)

    def explain(self, x: NDArray, count: int) -> Explanation:
        own, count = self.ensemble, min(count, len(self.encoder.places))
        heaviest = functools.partial(attention.heaviest, own.params, own.members, count)
        places, weights = self._run(heaviest, x)
        places = self.encoder.places[places.ravel()]
        rows = {
            "query": np.arange(len(x)).repeat(count),
            "row": self.table.rows[places],
            "place": places,
            "label": self.table.labels[places],
            "weight": weights.ravel(),
        }
        shares, baseline = explanation.shares(self._explained, self.table.x, x)
        chosen = (shares.sum(1) + baseline).argmax(1)  # Of classes, the likeliest.
        return Explanation(
            pd.DataFrame(rows)[weights.ravel() != 0].reset_index(drop=True),
            pd.DataFrame(
                shares[range(len(x)), :, chosen], columns=self.table.features.names
            ),
            baseline[chosen],
        )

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
