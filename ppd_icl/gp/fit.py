"""Hyperparameters by maximum marginal likelihood. The data are in standard units."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

from ppd_icl import kernels, sharding
from ppd_icl.gp import constant, neighbors, objectives
from ppd_icl.gp.search import BOUNDS, STARTS, Space, refine, search
from ppd_icl.likelihoods.record import Likelihood, Row

# The chain rule is searched on this many terms, each given this many earlier rows.
TERMS, EARLIER = 4096, 20

# So few leave the place on a ridge to chance, so the last steps take up to this many.
# With d > 2 features neighbours cost more to find, and they take 4/d² of that.
LAST_TERMS = 2**17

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

    gp: Any
    at_bound: list[tuple[str, int, str]]
    gain: float
    free: int
    mean: float = 0.0


def space_of(
    kernel: kernels.Kernel, groups: tuple[int, ...], given: dict[str, Any] | None = None
) -> Space:
    """Those of `lengthscale`, `amplitude` and `noise` that are not given.

    Args:
      groups: for each column, the index of its lengthscale.
    """
    given = {name: np.asarray(v, np.float64) for name, v in (given or {}).items()}
    if kernel is kernels.linear and "lengthscale" not in given:
        given.setdefault("amplitude", np.float64(1))  # Only α/ℓ matters.
    free = {name: ends for name, ends in BOUNDS.items() if name not in given}
    return Space(kernel, groups, given, free)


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


def _pure_noise(space: Space, y: NDArray) -> float:
    variance = max(np.mean(y**2), 1e-300)
    unknown_mean = np.log1p(len(y) * space.constant**2 / variance) / 2
    return len(y) / 2 * (1 + np.log(variance)) + unknown_mean


def unfitted(space: Space) -> Fit:
    """With 1 for all that is free."""
    return Fit(space.at(np.zeros(len(space.names)))[0], [], np.inf, 0)


def fit(
    x: NDArray,
    y: NDArray,
    space: Space,
    bars: NDArray | None = None,
    exact_rows: int | None = None,
) -> Fit:
    """Under normal noise.

    Args:
      bars: each row's known error bar.
      exact_rows: with more rows than this, the later ones enter by the chain rule.
    """
    if not space.names:
        return unfitted(space)
    variance = 0 * y if bars is None else bars**2
    if exact_rows is not None and exact_rows < len(y):
        with _working_on(exact_rows):
            return _by_chain_rule(space, x, y, variance, exact_rows)
    with _working_on(len(y)):
        best = search(lambda: objectives.closed_form(x, y, variance), space)
    return _result(space, best.x, _pure_noise(space, y) - best.fun)


def _by_chain_rule(
    space: Space, x: NDArray, y: NDArray, variance: NDArray, head: int
) -> Fit:
    """In a fixed random order. Neighbours come from all rows, so none is too fine."""
    order = np.random.default_rng(0).permutation(len(y))
    x, y, variance = x[order], y[order], variance[order]
    last = max(TERMS, 4 * LAST_TERMS // max(x.shape[1], 2) ** 2)
    few, many = (
        np.unique(np.linspace(head, len(y) - 1, count).round().astype(int))
        for count in (TERMS, last)
    )
    first = (
        objectives.closed_form(x[:head], y[:head], variance[:head]) if head else None
    )

    def groups(theta: Any, rows: NDArray) -> neighbors.Groups:
        near = neighbors.earlier(space.place(theta, x), rows, EARLIER)
        return neighbors.gather(x, y, variance, rows, near)

    is_free, near, starts = "lengthscale" in space.bounds, groups(None, few), []
    gaps = np.linalg.norm(near.x - near.x[:, -1:], axis=2)[near.real].clip(0)
    if is_free and gaps.any():  # Structure can be as fine as the rows are dense.
        spacing = float(np.median(gaps[gaps > 0]))
        ends = min(BOUNDS["lengthscale"][0], spacing / 100), BOUNDS["lengthscale"][1]
        space = dataclasses.replace(space, bounds=space.bounds | {"lengthscale": ends})
        starts = [(spacing, 0.3)] * (spacing < STARTS[0][0] / 2)
    sample = objectives.chain_rule(near, first)
    best = search(lambda: sample, space, starts, 1e-6)
    theta, value = best.x, best.fun
    if space.moves_rows or len(many) > len(few):
        whole = objectives.chain_rule(groups(theta, many), first)
        share = (head + len(few)) / (head + len(many))
        theta, value = refine(whole, sample, share, space, theta)
    labels = np.append(y[:head], y[many])
    return _result(space, theta, _pure_noise(space, labels) - value)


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
        return unfitted(space)
    fits_odds = likelihood.labels.is_binary and "amplitude" in bounds
    if fits_odds:
        bounds["amplitude"] = 1e-3, 100  # By there the logistic curve is a step.
    space = dataclasses.replace(space, bounds=bounds, spread=spread)

    def make() -> objectives.Objective:
        evidence = objectives.Propagated(likelihood, x, rows)
        return objectives.with_modest_odds(evidence) if fits_odds else evidence

    with _working_on(len(x)):
        best = search(make, space, precision=1e-5)
    flat = (
        constant.fit(likelihood, rows, 0, spread).misfit
        if bounds.keys() - {"prior_mean"}
        else np.inf
    )
    return _result(space, best.x, flat - best.fun)
