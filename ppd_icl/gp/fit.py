"""Hyperparameters by maximum marginal likelihood. The data are in standard units."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

from ppd_icl import kernels, sharding
from ppd_icl.errors import require
from ppd_icl.gp import constant, neighbors, objectives
from ppd_icl.gp.search import BOUNDS, STARTS, Space, descend, search
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.record import Likelihood, Row

# The chain rule takes this many of its terms, each given this many earlier rows.
TERMS, EARLIER = 4096, 20

# Up to here BLAS threads gain little, and on a busy machine they spin waiting for
# each other, which makes a fit a hundred times as slow.
_ONE_THREAD_ROWS = 1000


class Fit(NamedTuple):
    """The result.

    Attributes:
      at_bound: (name, index, "lower" or "upper") for each value that ended there.
      gain: nats of log likelihood over labels that are pure noise.
      mean: what was added to the prior mean.
    """

    gp: GP
    at_bound: list[tuple[str, int, str]]
    gain: float
    free: int
    mean: float = 0.0


def space_of(
    x: NDArray,
    kernel: kernels.Kernel,
    given: dict[str, Any] | None,
    groups: tuple[int, ...] | None,
) -> Space:
    """Those of `lengthscale`, `amplitude` and `noise` that are not given."""
    given = {name: np.asarray(v, np.float64) for name, v in (given or {}).items()}
    if kernel is kernels.linear and "lengthscale" not in given:
        given.setdefault("amplitude", np.float64(1))  # Only α/ℓ matters.
    free = {name: ends for name, ends in BOUNDS.items() if name not in given}
    require(
        len(x) > 1 or not free,
        "one row (1 sample) is too few to fit hyperparameters; add rows, or give "
        "the lengthscale, amplitude and noise",
    )
    return Space(kernel, groups or tuple(range(x.shape[1])), given, free)


@contextlib.contextmanager
def _working_on(rows: int) -> Iterator[None]:
    threads = 1 if rows <= _ONE_THREAD_ROWS else None
    with sharding.float64_on_host(), threadpoolctl.threadpool_limits(threads, "blas"):
        yield


def _result(space: Space, theta: NDArray, gain: float) -> Fit:
    at_bound = [
        (*name, side)
        for name, value, ends in zip(space.names, theta, space.ends, strict=True)
        for side, end in zip(("lower", "upper"), ends, strict=True)
        if abs(value - end) < 0.05
    ]
    gp, mean = space.at(theta)
    return Fit(gp, at_bound, gain, len(theta), mean)


def _pure_noise(y: NDArray) -> float:
    return len(y) / 2 * (1 + np.log(max(np.mean(y**2), np.finfo(float).tiny)))


def fit(
    x: NDArray,
    y: NDArray,
    kernel: kernels.Kernel = kernels.rbf,
    given: dict[str, Any] | None = None,
    groups: tuple[int, ...] | None = None,
    bars: NDArray | None = None,
    exact_rows: int | None = None,
) -> Fit:
    """Under normal noise, fits the hyperparameters that are not given.

    Args:
      groups: for each column, the index of its lengthscale. By default its own.
      bars: each row's known error bar.
      exact_rows: with more rows than this, the later ones enter by the chain rule.
    """
    space = space_of(x, kernel, given, groups)
    if not space.bounds:
        return Fit(space.at(None)[0], [], np.inf, 0)
    variance = 0 * y if bars is None else bars**2
    if exact_rows is not None and exact_rows < len(y):
        with _working_on(exact_rows):
            return _by_chain_rule(space, x, y, variance, exact_rows)
    with _working_on(len(y)):
        best = search(lambda: objectives.closed_form(x, y, variance), space)
    return _result(space, best.x, _pure_noise(y) - best.fun)


def _by_chain_rule(
    space: Space, x: NDArray, y: NDArray, variance: NDArray, head: int
) -> Fit:
    """In a fixed random order. Neighbours come from all rows, so none is too fine."""
    order = np.random.default_rng(0).permutation(len(y))
    x, y, variance = x[order], y[order], variance[order]
    rows = np.unique(np.linspace(head, len(y) - 1, TERMS).astype(int))
    first = (
        objectives.closed_form(x[:head], y[:head], variance[:head]) if head else None
    )

    def groups(lengthscale: Any) -> neighbors.Groups:
        near = neighbors.earlier(x / lengthscale, rows, EARLIER)
        return neighbors.gather(x, y, variance, rows, near)

    is_free = "lengthscale" in space.bounds
    near, starts = (
        groups(1 if is_free else space.at(np.zeros(len(space.names)))[0].lengthscale),
        STARTS,
    )
    gaps = np.linalg.norm(near.x - near.x[:, -1:], axis=2)[near.real].clip(0)
    if is_free and gaps.any():  # Structure can be as fine as the rows are dense.
        spacing = float(np.median(gaps[gaps > 0]))
        ends = min(BOUNDS["lengthscale"][0], spacing / 100), BOUNDS["lengthscale"][1]
        space = dataclasses.replace(space, bounds=space.bounds | {"lengthscale": ends})
        starts += ((spacing, 0.3),) * (spacing < STARTS[0][0] / 2)  # type: ignore[assignment]
    objective = objectives.chain_rule(near, first)
    best = search(lambda: objective, space, starts, 1e-6)
    if is_free and max(space.groups):  # The fitted scales change which rows are near.
        objective = objectives.chain_rule(
            groups(space.at(best.x)[0].lengthscale), first
        )
        best = descend(objective, space, best.x, 200, 1e-6)
    return _result(space, best.x, _pure_noise(np.append(y[:head], y[rows])) - best.fun)


def propagate(
    likelihood: Likelihood,
    x: NDArray,
    rows: Row,
    space: Space,
    spread: float,
    fits_mean: bool,
) -> Fit:
    """Under any likelihood, by expectation propagation's marginal likelihood.

    Args:
      spread: about how much f varies.
    """
    bounds = space.bounds | (
        {"prior_mean": (np.exp(-100), np.exp(100))} if fits_mean else {}
    )
    if not bounds:
        return Fit(space.at(None)[0], [], np.inf, 0)
    if likelihood.labels.is_binary and "amplitude" in bounds:
        bounds["amplitude"] = 1e-3, 100  # By there the logistic curve is a step.
    space = dataclasses.replace(space, bounds=bounds, spread=spread)
    with _working_on(len(x)):
        make = functools.partial(objectives.Propagated, likelihood, x, rows)
        best = search(make, space, precision=1e-5)
    flat = (
        constant.fit(likelihood, rows, 0, spread).misfit
        if space.given.keys() < set(BOUNDS)
        else np.inf
    )
    return _result(space, best.x, flat - best.fun)
