"""A model beside its table: features in the table's own units in, distributions out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.fit import maximize
from ppd_icl.gp.neighbors import Search
from ppd_icl.predictor import runner
from ppd_icl.predictor.adaptive import ensemble
from ppd_icl.predictor.adaptive.encoder import Encoder, Tokenizer
from ppd_icl.predictor.adaptive.ensemble import Ensemble, Params
from ppd_icl.predictor.adaptive.fit import Parts, fit
from ppd_icl.predictor.adaptive.histogram import Histogram
from ppd_icl.predictor.adaptive.members import EXTRA
from ppd_icl.support import sharding
from ppd_icl.transformer.weights import static

# Queries are encoded this many at a time.
BATCH = 4096


@struct.dataclass(eq=False)
class TablePosterior:
    """The model as a JAX function. Call it on features [q, d], for a `Histogram`.

    Attributes:
      width: d, the number of features.
      dtype: the precision that it works in.
    """

    features: Tokenizer
    model: Ensemble
    width: int = static()
    dtype: np.dtype = static()

    def __call__(self, x: Any) -> Histogram:
        runner.check_queries(x, self.width, self.dtype)
        return self._answer(jnp.asarray(x, self.dtype))

    @jax.jit
    def _answer(self, x: jax.Array) -> Histogram:
        return self.model(self.features(x))


@dataclasses.dataclass
class FittedTable:
    """A table and the parameters that were fitted to it."""

    encoder: Encoder
    params: Params

    @classmethod
    def of(cls, spec: Parts, encoder: Encoder) -> "FittedTable":
        """Fits a table, with a progress bar for the user who waits."""
        if spec.neighbors:  # Without its copies, the table may have too few rows.
            others = len(encoder.rows.views) - 1
            spec = dataclasses.replace(spec, neighbors=min(spec.neighbors, others))
        with maximize.fitting(runner.one_device(), True, len(spec.members) + 1) as bar:
            fitted = fit(spec, encoder.rows, encoder.seed, bar.update)
        found = cls(encoder, fitted.params)
        found.model = fitted
        return found

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no device arrays; its first query reads the rows again."""
        return {"encoder": dataclasses.replace(self.encoder), "params": self.params}

    @functools.cached_property
    def model(self) -> Ensemble:
        """The model, which has read the rows."""
        with sharding.working(np.float64, runner.one_device()):
            return ensemble.read(self.params, self.encoder.rows)

    @functools.cached_property
    def _searches(self) -> dict[str, Search]:
        views = self.encoder.rows.views
        return {
            name: Search(own.tokens(views, np.zeros((1, EXTRA))), own.gp().kernel)
            for name, own in self.params.members.items()
        }

    def _near(self, views: NDArray) -> dict[str, NDArray] | None:
        """Each member's nearest rows to tokens [q, ways, 3, columns], if it has any."""
        if not (count := self.params.neighbors):
            return None
        flat, nothing = views.reshape(-1, *views.shape[2:]), np.zeros((1, EXTRA))
        found = {
            name: self._searches[name](own.tokens(flat, nothing), count)
            for name, own in self.params.members.items()
        }
        return {k: near.reshape(*views.shape[:2], -1) for k, near in found.items()}

    def _batch(self, x: NDArray) -> Histogram:
        """Queries that lack a number go by themselves, since each takes many ways."""
        has_holes, parts = self.encoder.has_holes(x), []
        for own in filter(len, (x[~has_holes], x[has_holes])):
            queries = self.encoder.queries(own)
            given = queries, self._near(queries.views)
            parts.append(runner.map_rows(self.model, given, len(self.params.kept)))
        order = np.argsort(np.argsort(has_holes, kind="stable"))
        return jax.tree.map(lambda *a: np.concatenate(a)[order], *parts)

    def predict(
        self, x: NDArray, advance: Callable[[int], Any] = lambda count: None
    ) -> Histogram:
        """The distribution at features [q, d], in which cells may be missing.

        Args:
          advance: is told how many more queries are done.
        """
        parts = []
        for batch in np.split(x, range(BATCH, len(x), BATCH)):
            parts.append(self._batch(batch))
            advance(len(batch))
        return jax.tree.map(lambda *a: np.concatenate(a), *parts)

    def left_out(self) -> tuple[Histogram, NDArray]:
        """The distributions of the rows that are kept, each given the others; and y."""
        y = self.encoder.rows.labels.y[self.params.kept]
        own = self.model.heads.own(len(y))
        return runner.map_rows(self.model.left_out, own, len(y)), y

    def counts(self) -> tuple[int, int]:
        """A query's kernel-attention layers, and all its layers.

        The members run side by side. The spread comes after them, and then the heads.
        """
        first = next(iter(self.model.members.values()))
        each = [member.counts() for member in (first, self.model.spread) if member]
        return tuple(np.sum(each, 0) + 1)

    def posterior(self, dtype: np.dtype) -> TablePosterior:
        """The model as a JAX function in this precision."""
        features, own = sharding.cast((self.encoder.features, self.model), dtype)
        return jax.device_put(
            TablePosterior(features, own, self.encoder.x.shape[1], dtype)
        )
