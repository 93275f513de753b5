"""A table's fit: from several starts, on rows padded to a size class, at any size.

Python picks the starts and the rows. Every descent is `newton.fit`. The data are in
standard units.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import threadpoolctl
import tqdm
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.fit import newton, objectives
from ppd_icl.fit.newton import Descent
from ppd_icl.fit.objectives import Objective
from ppd_icl.fit.space import FLOOR, Space, at_bounds, role_of
from ppd_icl.gp import neighbors, repeats
from ppd_icl.kernels import Kernel
from ppd_icl.kernels.formula import Values
from ppd_icl.support import sharding
from ppd_icl.tasks import SEARCH_SIZE, Context, padded_size

# (lengthscale / √d, noise / amplitude), from wiggly to nearly linear.
STARTS = ((0.04, 0.3), (0.2, 0.5), (1.0, 0.5), (4.0, 0.1))

# On a larger table the starts first descend on this many rows. The best few go on.
_SAMPLE, _CONTENDERS = 256, 3

# Nats. Each descent runs until a step would gain less than the first, and the best ones
# on to the second. One that lags by the third is given up.
_ROUGH, _FINE, _HOPELESS = 0.05, 2e-4, 20

# Vecchia's approximation is searched on this many terms, each given this many rows.
TERMS, EARLIER = 4096, 20

# So few leave the place on a ridge to chance, so the last steps take up to this many.
# With d > 2 features neighbours cost more to find, and they take 4/d² of that.
LAST_TERMS = 2**17

# Up to here BLAS threads gain little, and on a busy machine they spin waiting for
# each other, which makes a fit a hundred times as slow.
_ONE_THREAD_ROWS = 1000

# Rows, or nats of gain, that each free value needs before it says something.
_PER_VALUE = 10

# On a terminal, a fit shows its progress after this many seconds. The bar counts
# races, of which a search usually has this many.
_PATIENCE, _RACES = 5.0, 5

_pools = functools.cache(threadpoolctl.ThreadpoolController)

# BLAS has one limit for the process. The first fit sets it, and the last one lifts it.
_holders: list[Any] = []
_holding = threading.Lock()


class Fit(NamedTuple):
    """The hyperparameters that a search found, and how well they do.

    Attributes:
      at_bound: (name, index, "lower" or "upper") for each value that ended there.
      gain: nats of log likelihood over labels that are pure noise.
      misfit: the objective's value.
    """

    values: Values
    at_bound: list[tuple[str, int, str]]
    gain: float
    free: int
    misfit: float = np.nan

    def is_settled_by(self, rows: int) -> bool:
        """With fewer rows and less gain, chance alone takes values to their bounds."""
        return max(rows, self.gain) >= _PER_VALUE * self.free


def unfitted(space: Space) -> Fit:
    """The result where nothing can be fitted: 1 for each value that is free."""
    return Fit(space.values(np.zeros(len(space.names))), [], np.inf, 0)


def _padded(rows: Context) -> Context:
    return rows.padded(padded_size(max(len(rows.y), SEARCH_SIZE), is_fine=True))


def pure_noise(y: NDArray, constant: float = 0.0) -> float:
    """−log p(y) if no row says anything of another, but of an unknown mean."""
    variance = np.maximum(np.mean(y**2, 0), 1e-300)
    unknown_mean = np.log1p(len(y) * constant**2 / variance) / 2
    return np.sum(len(y) / 2 * (1 + np.log(2 * np.pi * variance)) + unknown_mean)


def _is_rugged(space: Space) -> bool:
    """Terms that can trade places, and axes that turn, leave many optima."""
    terms = sum(any(f.groups for f in term) for term in space.terms)
    return terms > 1 or "angle" in map(role_of, space.free)


def _scattered(space: Space, around: Sequence[NDArray], sd: float) -> list[NDArray]:
    moves = np.random.default_rng(0).normal(0, sd, np.shape(around))
    return list(np.clip(np.add(around, moves), *space.ends()))


def starts_of(space: Space, more: Sequence[tuple] = ()) -> list[NDArray]:
    count = max(len(free.starts) for free in space.free.values())
    variants = [(*STARTS[1], k) for k in range(1, count)]
    # Beside a strong trend, a weak term's fine detail shows only under low noise.
    quiet = [(STARTS[0][0], 0.02)] * _is_rugged(space)
    found = [space.start(*each) for each in (*STARTS, *variants, *quiet, *more)]
    if _is_rugged(space):
        found += _scattered(space, found[1:3] * 4, 1)
    return list(map(np.array, dict.fromkeys(map(tuple, found))))


def wakened(space: Space, theta: NDArray) -> NDArray:
    """θ with huge lengthscales and tiny amplitudes pulled in.

    Out there a feature or a term has no effect, and so no gradient brings it back.
    """
    roles = np.array([role_of(name) for name, _ in space.names])
    low = np.where(np.isin(roles, ["amplitude", "noise"]), np.log(0.01), -np.inf)
    high = np.where(np.isin(roles, ["lengthscale", "correlation"]), np.log(30), np.inf)
    return np.clip(theta, low, high)


def _second_chances(space: Space, theta: NDArray, rows: int) -> list[NDArray]:
    """From an optimum, with a say for each feature that was dropped on the way."""
    awake = wakened(space, theta)
    awake = np.where(awake < theta, space.start(0.37, 1), awake)
    found, gp = [awake] * bool((awake != theta).any()), space.at(theta)[0]
    if _is_rugged(space):
        found += _scattered(space, [awake] * 4, 2)
    roles = np.array([role_of(name) for name, _ in space.names])
    move = 1.0 * ((roles == "lengthscale") & (awake == theta))
    if gp.noise < gp.amplitude / 10 and move.any() and rows >= _PER_VALUE * len(theta):
        # Little noise leaves several optima close together, and may be a sharp bend.
        found += [theta + move / 2, theta - move / 2]
        found += [theta - 1.5 * move - 4 * (roles == "noise")]
    return [np.clip(each, *space.ends()) for each in found]


class Multistart:
    """Descents in one space, on one device, with a bar for the user who waits."""

    def __init__(
        self, space: Space, mesh: Mesh, rows: int, pool: Executor, bar: tqdm.tqdm
    ) -> None:
        self.space, self.mesh, self.pool, self.bar = space, mesh, pool, bar
        self.rows = rows
        self.placed = jax.device_put(
            jax.tree.map(lambda a: np.asarray(a, float), space)
        )

    def _is_behind(self, own: Descent, other: Descent) -> bool:
        """Whether it only follows a better descent, or has no hope beside it."""
        here, there = (wakened(self.space, each.theta) for each in (own, other))
        lag = float(own.local.value) - float(other.local.value)
        is_near = abs(here - there).max() < (1 if own.is_done else 0.7)
        is_slow = own.is_done or (own.steps > 3 and not _is_rugged(self.space))
        return bool(is_near or (is_slow and lag > _HOPELESS + 10 * own.promised))

    def _side_by_side(
        self, advance: Callable[[Descent], Descent], field: list[Descent]
    ) -> list[Descent]:
        def in_thread(descent: Descent) -> Descent:
            with sharding.working(np.float64, self.mesh):
                return advance(descent)

        self.bar.update(0)  # Its clock moves.
        return list(self.pool.map(in_thread, field))

    def race(
        self, objective: Objective, starts: Sequence[NDArray | Descent], nats: float
    ) -> list[Descent]:
        """The distinct optima from these starts, to within `nats`, the best first."""
        is_large = sum(a.size for a in jax.tree.leaves(objective)) > 1000
        self.bar.total = max(self.bar.total, self.bar.n + 1)
        found = newton.fit(
            objective,
            self.placed,
            starts,
            nats,
            stride=1 if is_large else 16,
            each=self._side_by_side,
            is_behind=self._is_behind,
        )
        self.bar.update()
        return found

    def best(
        self,
        objective: Objective,
        starts: Sequence[NDArray],
        tolerance: float,
        sample: Objective | None = None,
    ) -> Descent:
        """The best optimum from these starts. A lone start stays in its own valley.

        Args:
          sample: the objective on fewer rows, which sorts out the starts first.
        """
        objective, is_cold = jax.device_put(objective), len(starts) > 1
        if sample and is_cold:
            scouts = self.race(jax.device_put(sample), starts, _ROUGH)
            starts = [wakened(self.space, each.theta) for each in scouts[:_CONTENDERS]]
        found = self.race(objective, starts, _ROUGH)
        require(
            np.isfinite(found[0].local.value),
            "the likelihood of the data is not a number at any start; give a larger "
            "noise, or check a kernel or a likelihood of your own",
        )
        for _ in range(is_cold * (3 if _is_rugged(self.space) else 1)):
            first = found[0]
            found += self.race(
                objective, _second_chances(self.space, first.theta, self.rows), _ROUGH
            )
            found.sort(key=lambda each: each.local.value)
            if found[0].local.value > first.local.value - 0.3:
                break
        close = [f for f in found[:2] if f.local.value < found[0].local.value + 1]
        return self.race(objective, close, tolerance)[0]


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    with _holding:
        _holders.append(None if _holders else _pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _holding:
            if limit := _holders.pop():
                limit.restore_original_limits()


@contextlib.contextmanager
def fitting(mesh: Mesh, is_small: bool, stages: int) -> Iterator[tqdm.tqdm]:
    """The precision and the device of a fit, with a bar for the user who waits.

    Args:
      is_small: its matrices are too small for BLAS's threads.
      stages: about how many times the bar will move.
    """
    style: dict[str, Any] = {"delay": _PATIENCE, "leave": False, "miniters": 0}
    style["bar_format"] = "{l_bar}{bar}| {n}/{total} stages [{elapsed}]"
    with (
        sharding.working(np.float64, mesh),
        _one_blas_thread() if is_small else contextlib.nullcontext(),
        tqdm.tqdm(desc="fit", total=stages, disable=None, **style) as bar,
    ):
        yield bar


@contextlib.contextmanager
def searching(
    space: Space, mesh: Mesh, rows: int, head: int | None = None
) -> Iterator[Multistart]:
    """A search, with its threads and its progress bar.

    Args:
      head: under Vecchia's approximation, how many rows enter jointly.
    """
    is_small = (rows if head is None else head) <= _ONE_THREAD_ROWS
    with (
        fitting(mesh, is_small, _RACES) as bar,
        ThreadPoolExecutor(2 if is_small else 1) as pool,
    ):
        yield Multistart(space, mesh, rows, pool, bar)


def _result(space: Space, found: Descent, flat: float) -> Fit:
    theta, gain = found.theta, flat - found.local.value
    ends = at_bounds(space, theta)
    return Fit(space.values(theta), ends, gain, len(theta), found.local.value)


def sample_of(rows: Context) -> Context | None:
    """Random rows, each with its nearest, so that fine structure shows too."""
    if (n := len(rows.y)) <= 1.5 * _SAMPLE:
        return None
    first = np.random.default_rng(0).permutation(n)
    pairs = np.column_stack([first, neighbors.others(rows.x, first, 1)]).ravel()
    return rows.take(list(dict.fromkeys(pairs))[:_SAMPLE])


def jointly(
    space: Space,
    rows: Context,
    objective_of: Callable[[Context], Objective],
    flat: float,
    mesh: Mesh,
    warm: NDArray | None = None,
    tolerance: float = _FINE,
) -> Fit:
    """The hyperparameters that maximise the joint likelihood of all the rows.

    Args:
      flat: the objective's value for labels that are pure noise.
      warm: the only θ to start from.
    """
    starts = starts_of(space) if warm is None else [wakened(space, warm)]
    sample = sample_of(rows) if len(starts) > 1 else None
    with searching(space, mesh, len(rows.y)) as search:
        whole = objective_of(_padded(rows))
        part = objective_of(_padded(sample)) if sample else None
        return _result(space, search.best(whole, starts, tolerance, part), flat)


def _chained(
    rows: Context, head: int, terms: NDArray, kernel: Kernel
) -> objectives.ChainRule:
    variance = rows.extra.get("error_bar", np.zeros(len(rows.y))) ** 2
    near = neighbors.earlier(rows.x, terms, EARLIER, kernel)
    groups = neighbors.in_batches(
        neighbors.gather(rows.x, rows.y, variance, terms, near)
    )
    count = len(groups.x)
    room = max(TERMS // neighbors.BATCH, 1 << (count - 1).bit_length()) - count
    groups = jax.tree.map(
        lambda a: np.pad(a, [(0, room)] + [(0, 0)] * (a.ndim - 1)), groups
    )
    first = objectives.ClosedForm(_padded(rows.take(slice(head)))) if head else None
    return objectives.ChainRule(groups, count, first)


def _finer(space: Space, groups: neighbors.Groups) -> tuple[Space, list[tuple]]:
    """Structure can be as fine as the rows are dense: lower bounds, and a start."""
    gaps = np.linalg.norm(groups.x - groups.x[:, :, -1:], axis=3)[groups.real]
    if not gaps.any():
        return space, []
    spacing, free = float(np.median(gaps[gaps > 0])), dict(space.free)
    for name in (name for name in free if role_of(name) == "lengthscale"):
        low, high = free[name].ends
        free[name] = free[name]._replace(ends=(min(low, spacing / 100), high))
    more = [(spacing, 0.3)] * (spacing < STARTS[0][0] / 2)
    return dataclasses.replace(space, free=free), more


def by_chain_rule(
    space: Space,
    rows: Context,
    head: int,
    constant: float,
    mesh: Mesh,
    warm: NDArray | None = None,
) -> Fit:
    """The fit of many rows under normal noise, by Vecchia's approximation.

    After the first `head` rows, each is predicted from its earlier neighbours alone.
    The order is random and fixed. Neighbours come from all rows, so none is too fine.
    """
    (n, d), rng = rows.x.shape, np.random.default_rng(0)
    site = repeats.sites_of(rows.x)
    if 2 < site.max() + 1 <= n // 2 and space.free.keys() - {"noise"}:
        return _by_sites(space, rows, site, head, constant, mesh, warm)
    rows = rows.take(rng.permutation(n))
    few, many = (
        np.unique(np.linspace(head, n - 1, count).round().astype(int))
        for count in (TERMS, max(TERMS, 4 * LAST_TERMS // max(d, 2) ** 2))
    )

    def chained(theta: NDArray, terms: NDArray) -> objectives.ChainRule:
        return _chained(rows, head, terms, space.at(theta)[0].kernel)

    sample = chained(space.start(*STARTS[1]) if warm is None else warm, few)
    space, more = _finer(space, sample.groups)
    starts = starts_of(space, more) if warm is None else [wakened(space, warm)]
    with searching(space, mesh, n, head) as search:
        pairs = sample_of(rows) if head > 1.5 * _SAMPLE else None
        part = objectives.ClosedForm(_padded(pairs)) if pairs else None
        found = search.best(sample, starts, _ROUGH, part)
        whole = jax.device_put(chained(found.theta, many))
        found = search.race(whole, [found.theta], 0.02)[0]
    labels = np.concatenate([rows.y[:head], rows.y[many]])
    return _result(space, found, pure_noise(labels, constant))


def _by_sites(
    space: Space,
    rows: Context,
    site: NDArray,
    head: int,
    constant: float,
    mesh: Mesh,
    warm: NDArray | None,
) -> Fit:
    """Most rows are repeats, which would be each other's only neighbours.

    Their scatter gives the noise, and each site's mean is then a row with an error bar.
    """
    if "noise" in space.free:
        noise = repeats.pure_error(rows, site)
    else:
        noise = 0.0 if space.is_share else space.given["noise"][0]
    means = repeats.merged(rows, site, max(noise, FLOOR))
    free = {name: each for name, each in space.free.items() if name != "noise"}
    quiet = Space(space.terms, space.given | {"noise": np.array([FLOOR])}, free, True)
    if warm is not None:
        warm = warm[[name != "noise" for name, _ in space.names]]
    fit = by_chain_rule(quiet, means, min(head, len(means.y) - 1), constant, mesh, warm)
    if space.is_share:
        noise = max(noise, fit.values["noise"][0])
    values = fit.values | {"noise": np.array([noise])}
    return fit._replace(values=values, free=len(space.names))
