"""Ordinary kriging: a flat prior on the mean, from one more forward pass.

The kernel's last term is a constant c², of the size of the rest, so A is as well
conditioned as before. With h = 1 − kᵀA⁻¹1, the flat prior's limit is

    μ + h β,    τ + h²c²/t,    where t = c² 1ᵀA⁻¹1  and  β = c² 1ᵀA⁻¹y / t.

Each of those is a mean that the transformer gives: for the labels y or for labels that
are all alike, at the query or at one that asks for the constant alone, where k = c²1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl.bounds import MomentErrors
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.solvers import Prepared
from ppd_icl.solvers.solver import Solution
from ppd_icl.tasks import Context

# Four means go into an answer, and t can be as low as about a half.
_SHARE = 1 / 8


class Kriged:
    """Answers as a `Prepared` does."""

    def __init__(
        self, gps: list[GP], context: Context, options: Options, earlier: Any = None
    ) -> None:
        [gp], self.is_local = gps, bool(options.neighbors)
        self.kernel: Any = gp.kernel
        self.c = float(gp.amplitude * context.x[0, -1])
        options = dataclasses.replace(options, tolerance=_SHARE * options.tolerance)
        alike = dataclasses.replace(context, y=np.full(len(context.y), self.c))
        self.passes: list[Prepared] = [
            Prepared(gps, rows, options, earlier and earlier.passes[i])
            for i, rows in enumerate((context, alike))
        ]
        self.plan, self.solver = self.passes[0].plan, self.passes[0].solver
        self.of_all = None if self.is_local else self._of_constant(context.x[:1])

    def _of_constant(self, queries: NDArray) -> list[Solution]:
        return [each.answer(self.kernel.last_alone(queries)) for each in self.passes]

    @property
    def mean(self) -> float | None:
        """β. With neighbours each query has its own."""
        if self.of_all is None:
            return None
        return self.c * (self.of_all[0].mean / self.of_all[1].mean).item()

    def answer(
        self,
        queries: NDArray,
        advance: Callable[[int], Any] = lambda count: None,
        joint: bool = False,
    ) -> Solution:
        found, c = self.passes[0].answer(queries, advance, joint), self.c
        ones = self.passes[1].answer(queries)
        of_y, of_ones = self.of_all or self._of_constant(queries)
        with np.errstate(all="ignore"):
            h, t = 1 - ones.mean / c, of_ones.mean / c
            beta, in_h = of_y.mean / t, ones.errors.mean / c
            least = np.maximum(t - of_ones.errors.mean / c, 0)
            in_beta = (of_y.errors.mean + abs(beta) * (t - least)) / least
            added = c**2 * h**2 / t
            errors = MomentErrors(
                found.errors.mean + abs(h) * in_beta + in_h * (abs(beta) + in_beta),
                found.errors.variance + c**2 * (abs(h) + in_h) ** 2 / least - added,
            )
            factors = found.factors and (
                np.hstack([found.factors[0], -(c**2) * h / t]),
                np.hstack([found.factors[1], h]),
            )
            moments = found.mean + h * beta, found.variance + added
        return Solution(*moments, errors, found.depth, found.layers, factors)
