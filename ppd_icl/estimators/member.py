"""One member of the adaptive estimator on a table: its rows read, and its answers."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl import bounds
from ppd_icl.adaptive import kinds, moments, residuals
from ppd_icl.adaptive.design import Design
from ppd_icl.adaptive.kinds import KINDS
from ppd_icl.adaptive.labels import Labels
from ppd_icl.adaptive.residuals import Residuals
from ppd_icl.adaptive.stacked import Part
from ppd_icl.adaptive.warp import Warp
from ppd_icl.distributions import Normal
from ppd_icl.estimators.prepared import map_chunks
from ppd_icl.fit import maximize
from ppd_icl.fit.space import FLOOR
from ppd_icl.gp.neighbors import Search, others
from ppd_icl.kernels import GP
from ppd_icl.kernels.formula import Formula
from ppd_icl.support import sharding
from ppd_icl.tasks import Context

# The most rows whose residuals are kept.
RESIDUALS = 8192

# Up to this many rows, spare layers cost less than the programs that they save.
_SMALL = 320


def mesh() -> Mesh:
    """One device, on which the members take turns from several threads."""
    return sharding.mesh([sharding.local(np.float64).devices.flat[0]])


def run(function: Any, *arguments: Any, static: tuple[str, ...] = ()) -> Any:
    """Compiled, and in float64."""
    with sharding.working(np.float64, mesh()):
        return sharding.quickly_compiled(function, *static)(*arguments)


def _transformed(bend: Any, labels: Context) -> tuple[Warp, Array]:
    warp = Warp.of(bend, labels)
    return warp, warp(labels.x)


def _top(gps: GP, x: Array) -> Array:
    return jax.vmap(lambda gp: gp.latent_variance(x).max() / gp.amplitude**2)(gps).max()


def _least_noise(rows: int) -> float:
    """σ/s, where s is the largest prior sd of a row, and a query reads so many rows.

    The fit's floor is a share of the amplitude, and a steep trend lifts s far above it.
    Rounding moves a variance by about ε√κ s², with κ = rows s²/σ². Here that is σ²/4.
    """
    return float(4 * np.finfo(np.float64).eps * rows**0.5) ** (1 / 3)


def _answer(residuals: Residuals, kernel: Formula, factor: Any, table: Array) -> Part:
    """Its columns are the moments, the variance from missing cells, and features."""
    part = residuals.part(kernel, table[:, 3:], Normal(table[:, 0], table[:, 1]))
    return part.scaled(factor).widened(table[:, 2])


@dataclasses.dataclass(frozen=True)
class Reader:
    """A kernel and a transform that have read the rows.

    Attributes:
      values: the hyperparameters by name, each with a first axis over the draws.
      neighbors: how many rows a query attends to, or None for all.
    """

    kind: str
    values: dict[str, NDArray]
    design: Design
    labels: Labels
    neighbors: int | None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no device arrays; its first query reads the rows again."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}

    @functools.cached_property
    def transformed(self) -> tuple[Warp, Context]:
        """The rows' `extra` has the ends of each label's cell."""
        t = self.labels.t
        labels = maximize.padded(Context(np.vstack([t, self.labels.cells]).T, t))
        warp, found = jax.device_get(
            run(_transformed, self.values["bend"][0, 0], labels)
        )
        y, low, high = found[: len(t)].T
        x = self.design.rows(KINDS[self.kind].ranks)
        return warp, Context(x, y, None, {"low": low, "high": high})

    @property
    def rows(self) -> Context:
        return dataclasses.replace(self.transformed[1], extra={})

    @functools.cached_property
    def gps(self) -> GP:
        terms = kinds.space_for(KINDS[self.kind], self.design.columns).terms
        each = [
            Formula(terms, {k: v[i] for k, v in self.values.items()}).gp(noise[0])
            for i, noise in enumerate(self.values["noise"])
        ]
        return jax.tree.map(lambda *a: np.stack(a), *each)

    @functools.cached_property
    def posteriors(self) -> Any:
        """`newton_schulz`, at a depth that its bound says has converged."""
        gps, rows, count = self.gps, maximize.padded(self.rows), self.neighbors
        span = None if count else min(sharding.span(mesh()), len(rows.y))
        top = float(run(_top, gps, rows.x))
        least = _least_noise(count or len(rows.y)) * top**0.5
        shares = np.maximum(gps.noise / gps.amplitude, least)
        gps, share = (
            dataclasses.replace(gps, noise=shares * gps.amplitude),
            shares.min(),
        )
        share = min(share, FLOOR) if len(rows.y) <= _SMALL else share
        spectrum = bounds.Spectrum(1, 1 + (count or span or 1) * top / share**2)
        depth = bounds.newton_schulz_depth(spectrum, 1e-13)
        shape = depth + -depth % 3, span, count
        return run(
            moments.read, gps, rows, top, *shape, static=("depth", "span", "count")
        )

    def counts(self) -> tuple[int, int]:
        """A query's kernel-attention layers, and all its layers."""
        if self.neighbors:
            return self.posteriors.inner.args[0].counts_after()
        weights = self.posteriors.weights
        return weights.counts_after(None, -(-len(self.labels.y) // weights.span))

    @property
    def _kernel(self) -> Any:
        return jax.tree.map(lambda a: a[0], self.gps.kernel)

    @functools.cached_property
    def _search(self) -> Search:
        return Search(self.rows.x, self._kernel)

    def at(self, x: NDArray, near: NDArray | None = None) -> Normal:
        """Of the transformed label, for queries in the design's columns."""
        posteriors, at = self.posteriors, sharding.quickly_compiled(moments.at)
        if self.neighbors and near is None:
            near = self._search(x, self.neighbors)

        def gather(places: NDArray) -> tuple[NDArray, NDArray | None]:
            index = places[:, 0].astype(int)
            return x[index], None if near is None else near[index]

        return map_chunks(
            lambda chunk: at(posteriors, *chunk),
            np.arange(len(x), dtype=float)[:, None],
            mesh(),
            rows=self.neighbors or len(self.labels.y),
            gather=gather,
        )

    def left_out(self, kept: NDArray) -> Normal:
        """These rows' moments, each given the other rows."""
        if not self.neighbors:
            found = jax.device_get(run(moments.left_out, self.posteriors))
            return jax.tree.map(lambda a: a[kept], found)
        x = self.rows.x
        return self.at(x[kept], others(x, kept, self.neighbors, self._kernel))

    def residuals(self, kept: NDArray, left_out: Normal) -> Residuals:
        """Padded by repeating the last row, so that all its numbers are sound."""
        rows, columns = maximize.take(self.transformed[1], kept), self.design.columns
        x = rows.x[:, : columns.width + columns.categories]
        mask = maximize.padded(Context(x, rows.y)).mask
        index = np.minimum(np.arange(len(mask)), len(kept) - 1)
        found = Residuals(dataclasses.replace(rows, x=x), left_out)
        found = jax.tree.map(lambda a: a[index], found)
        return Residuals(dataclasses.replace(found.rows, mask=mask), found.left_out)


@dataclasses.dataclass(frozen=True)
class Member:
    """A reader, and its attention to its own residuals.

    Attributes:
      kept, left_out: the places of some rows, and their moments given the others.
      head: the attention's values by name.
      factor: on every scale; see `search.Found`.
    """

    reader: Reader
    kept: NDArray
    left_out: Normal
    head: dict[str, NDArray]
    factor: float

    @classmethod
    def of(cls, reader: Reader, factor: float, start: maximize.Starter) -> "Member":
        kept = np.random.default_rng(0).permutation(len(reader.labels.y))[:RESIDUALS]
        found = reader.left_out(kept)
        rows = reader.residuals(kept, found)
        head = residuals.fit(rows, reader.design.columns, start)
        return cls(reader, kept, found, head, factor)

    @functools.cached_property
    def _attention(self) -> tuple[Residuals, Formula]:
        terms = residuals.space_for(self.reader.design.columns).terms
        rows = self.reader.residuals(self.kept, self.left_out)
        return rows, Formula(terms, self.head)

    @functools.cached_property
    def own(self) -> tuple[Part, NDArray]:
        """At the rows that are kept, with padding: as `Residuals.own` gives them."""
        part, log_p = jax.device_get(run(Residuals.each_own, *self._attention))
        return part.scaled(self.factor), log_p

    def part(self, x: NDArray) -> Part:
        """A query with missing cells is asked in each way of completing it."""
        reader, (rows, kernel) = self.reader, self._attention
        ways = reader.design.queries(x, KINDS[reader.kind].ranks)
        found = reader.at(ways.reshape(-1, ways.shape[2]))
        mean, variance = (a.reshape(-1, len(x)) for a in (found.mean, found.variance))
        features = ways[..., : rows.rows.x.shape[1]].mean(0)
        table = np.column_stack([mean.mean(0), variance.mean(0), mean.var(0), features])
        answer = sharding.quickly_compiled(_answer)
        return map_chunks(
            lambda chunk: answer(rows, kernel, self.factor, chunk),
            table,
            mesh(),
            rows=len(self.kept),
        )
