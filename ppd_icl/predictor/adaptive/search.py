"""A member's hyperparameters: their mode under the prior, and draws around it."""

from typing import NamedTuple, cast

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import DivergenceError
from ppd_icl.fit import hamiltonian, newton
from ppd_icl.fit.newton import Descent
from ppd_icl.fit.objectives import Shrunk
from ppd_icl.predictor.adaptive import evidence
from ppd_icl.predictor.adaptive.evidence import Evidence, Problem
from ppd_icl.predictor.adaptive.priors import MemberSpace, Prior, flat, unflat
from ppd_icl.predictor.adaptive.settings import Values
from ppd_icl.support import sharding

# A descent stops when a step would gain fewer nats than this per block and target.
_TOLERANCE = 0.1

# The most steps on the first block alone, and in each descent on all blocks.
_FIRST_STEPS, _STEPS = 12, 28

# Steps between two returns to Python, where Ctrl-C works.
_STRIDE = 4

# Multiples of the sd between lengthscales that are tried, and the sd of their log.
_PARTINGS, _PARTING_DOUBT = np.geomspace(0.2, 4.4, 9), 0.6

# Less noise than this, in sd of the labels, may be structure that is finer still.
_QUIET = 0.2


class Found(NamedTuple):
    """The result of a member's search.

    Attributes:
      values: with a first axis over the draws. The mode is one draw.
      freedom: how many of the hyperparameters the rows have set, and not the prior.
      rises: Σ_i ∇μ(x_i)∇μ(x_i)ᵀ at the mode, [columns, columns].
      mode, prior: θ there, and the prior as the evidence has set it.
    """

    values: Values
    freedom: float
    rises: NDArray
    mode: NDArray
    prior: Prior


def _descend(
    objective: Shrunk, space: MemberSpace, start: NDArray, steps: int
) -> Descent:
    own = cast(Evidence, objective.inner)
    tolerance = _TOLERANCE * int(own.count) * float(own.blocks.targets)
    starts = [start.clip(*space.ends())]
    [found] = newton.fit(objective, space, starts, tolerance, _STRIDE, steps)
    if not np.isfinite(found.local.value):
        raise DivergenceError(
            "the fit left the finite numbers; check the table for wild values"
        )
    return found


def _likeliest_parting(prior: Prior, found: Descent, is_free: NDArray) -> Prior:
    """The prior whose sd between lengthscales has the most evidence.

    The likelihood is taken as normal in θ near the mode that `prior` has led to.
    """
    block, offset = np.ix_(is_free, is_free), (found.theta - prior.centre)[is_free]
    precision = prior.precision(is_free)
    slope = found.local.gradient[is_free] - precision @ offset
    sizes, axes = np.linalg.eigh(found.local.curvature[block] - precision)
    curvature = axes * sizes.clip(0) @ axes.T

    def misfit(other: Prior) -> float:
        precision = other.precision(is_free)
        both, g = curvature + precision, slope + precision @ offset
        least = offset @ precision @ offset - g @ np.linalg.solve(both, g)
        volume = np.linalg.slogdet(both)[1] - np.linalg.slogdet(precision)[1]
        return least + volume + (np.log(other.parting) / _PARTING_DOUBT) ** 2

    return min((prior._replace(parting=each) for each in _PARTINGS), key=misfit)


def _in_blocks(problem: Problem, space: MemberSpace, theta: NDArray) -> Evidence:
    """The evidence of blocks whose rows are near under the kernel at θ."""
    kernel, tokens = space.at(theta)[0].kernel, np.pad(problem.x, ((0, 0), (0, 2)))
    return evidence.of(problem, kernel.place(tokens), evidence.BLOCKS)  # type: ignore[attr-defined]


def _mode(
    problem: Problem, space: MemberSpace, prior: Prior, earlier: Found | None
) -> tuple[Shrunk, Descent, Prior]:
    """The objective, the mode of θ under it, and its prior."""
    if earlier:
        prior, blocks = earlier.prior, _in_blocks(problem, space, earlier.mode)
        objective = Shrunk(blocks, prior.centre, prior.precision())
        return objective, _descend(objective, space, earlier.mode, _STEPS), prior
    # Which rows are near is not yet known, so the first block is a random one.
    blocks = evidence.of(problem, np.zeros((len(problem.t), 1)), 1)
    own = unflat(prior.centre)
    objective = Shrunk(blocks, prior.centre, prior.precision())
    start = flat(own._replace(lengthscale=own.lengthscale - 0.5))
    found = _descend(objective, space, start, _FIRST_STEPS)
    blocks = _in_blocks(problem, space, found.theta)
    for turn in range(2):
        better = _likeliest_parting(prior, found, space.is_free)
        if turn and abs(np.log(better.parting / prior.parting)) < 0.5:
            break
        prior, objective = better, Shrunk(blocks, better.centre, better.precision())
        found = _descend(objective, space, found.theta, _STEPS)
    # Only the product can give one column a fine scale and a small share.
    is_quiet = unflat(found.theta).noise < np.log(_QUIET)
    if space.form.is_product and is_quiet and problem.is_warped:
        quiet = _descend(
            objective, space, flat(own._replace(noise=own.noise - 3)), _STEPS
        )
        found = min(found, quiet, key=lambda each: each.local.value)
    return objective, found, prior


def _draws(
    objective: Shrunk, space: MemberSpace, mode: Descent, count: int, seed: int
) -> NDArray:
    """Draws of θ. They keep the mode's transform, so their moments can be pooled."""
    moves = flat(unflat(space.is_free)._replace(bend=False))
    block, root = np.ix_(moves, moves), np.zeros_like(mode.local.curvature)
    root[block] = np.linalg.inv(np.linalg.cholesky(mode.local.curvature[block])).T
    draw, key = (
        sharding.quickly_compiled(hamiltonian.draws, "count"),
        jax.random.key(seed),
    )
    return np.asarray(draw(objective, space, mode.theta, root, key, count))


def search(
    problem: Problem,
    space: MemberSpace,
    prior: Prior,
    draws: int,
    seed: int,
    earlier: Found | None = None,
) -> Found:
    """A member's hyperparameters: their mode, or several draws from their posterior.

    Args:
      earlier: a search on like labels, which this one goes on from.
    """
    objective, mode, prior = _mode(problem, space, prior, earlier)
    thetas = _draws(objective, space, mode, draws, seed) if draws > 1 else [mode.theta]
    values = jax.tree.map(lambda *a: np.stack(a), *map(space.values, thetas))
    block = np.ix_(space.is_free, space.is_free)
    held = np.linalg.solve(mode.local.curvature[block], objective.precision[block])
    return Found(
        values, max(len(held) - np.trace(held), 0), mode.memory, mode.theta, prior
    )
