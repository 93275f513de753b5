"""The adaptive estimator's members side by side: their fit, and their mixture."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.adaptive import search
from ppd_icl.adaptive.design import Design
from ppd_icl.adaptive.kinds import KINDS
from ppd_icl.adaptive.labels import Labels
from ppd_icl.adaptive.stacked import Part, Stacked, stack
from ppd_icl.errors import DivergenceError
from ppd_icl.estimators.member import Member, Reader, mesh
from ppd_icl.fit import maximize
from ppd_icl.support import sharding
from ppd_icl.tasks import Context

# Queries are answered this many at a time.
_BATCH = 4096

_stack, _ALL = jax.jit(stack), search.Parts()


@dataclasses.dataclass(frozen=True)
class Ensemble:
    members: list[Member]
    weights: NDArray

    @property
    def first(self) -> Reader:
        """All members share its design, its labels and its number of neighbours."""
        return self.members[0].reader

    def _stacked(self, parts: Iterable[Part]) -> Stacked:
        def side_by_side(each: Iterable[Any]) -> Any:
            return jax.tree.map(lambda *a: np.column_stack(a), *each)

        warps = side_by_side(member.reader.transformed[0] for member in self.members)
        units = *self.first.labels.range, *self.first.labels.below_zero
        return Stacked(self.weights[None], side_by_side(parts), warps, *units)

    def left_out(self) -> tuple[Stacked, NDArray]:
        """The distributions of the rows that are kept, each given the others; and y."""
        kept = self.members[0].kept
        parts = [member.own[0] for member in self.members]
        found = self._stacked(jax.tree.map(lambda a: a[: len(kept)], parts))
        return found, self.first.labels.y[kept]

    def predict(self, x: NDArray, advance: Callable[[int], Any]) -> Stacked:
        """The features may be NaN. `advance` is told how many more queries are done."""
        has_holes, found = self.first.design.has_holes(x), []
        groups = map(np.flatnonzero, (~has_holes, has_holes))
        batches = [g[i : i + _BATCH] for g in groups for i in range(0, len(g), _BATCH)]
        for batch in batches:
            found.append([member.part(x[batch]) for member in self.members])
            advance(len(batch))
        order = np.argsort(np.concatenate(batches))
        return self._stacked(jax.tree.map(lambda *a: np.concatenate(a)[order], *found))


def _side_by_side(function: Callable[[Any, Any], Any], each: Iterable) -> list:
    """`function(item, starter)`, in threads, so that compilations overlap too."""

    def run(start: maximize.Starter, item: Any) -> Any:
        with sharding.working(np.float64, mesh()):
            return function(item, start)

    pool = ThreadPoolExecutor(len(KINDS))
    try:
        # On Ctrl-C the search ends first, and with it the members' next steps.
        with maximize.searching(mesh(), 0, searches=len(KINDS)) as start:
            return list(pool.map(functools.partial(run, start), each))
    finally:
        pool.shutdown(cancel_futures=True)


def stacked(members: list[Member]) -> Ensemble:
    """With the weights that give the rows left out the best log score."""
    log_p = np.column_stack([member.own[1] for member in members])
    with sharding.float64_on_host():
        is_real = np.arange(len(log_p)) < len(members[0].kept)
        weights = np.asarray(_stack(log_p, is_real))
    if not np.isfinite(weights).all():
        raise DivergenceError(
            "the fit left the finite numbers; check the table for wild values"
        )
    return Ensemble(members, weights)


def fit(
    design: Design,
    labels: Labels,
    neighbors: int | None,
    seed: int,
    parts: search.Parts = _ALL,
) -> Ensemble:
    names = list(KINDS) if parts.members else list(KINDS)[:1]

    def searched(name: str, start: maximize.Starter) -> search.Found:
        rows = Context(design.rows(KINDS[name].ranks), labels.t)
        return search.jointly(KINDS[name], design.columns, rows, seed, parts, start)

    def reader(name: str) -> Reader:
        return Reader(name, found[name].values, design, labels, neighbors)

    def member(name: str, start: maximize.Starter) -> Member:
        return Member.of(reader(name), found[name].factor, start)

    found = dict(zip(names, _side_by_side(searched, names), strict=True))
    # One by one, since the chain rule's batched solves cannot run side by side.
    for name in names if len(labels.y) > search.JOINT_ROWS else ():
        given = KINDS[name], design.columns, reader(name).rows
        head = 0 if neighbors else search.SAMPLE
        found[name] = search.on_all_rows(found[name], *given, head, mesh())
    return stacked(_side_by_side(member, names))
