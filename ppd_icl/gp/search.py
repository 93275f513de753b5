"""The search for hyperparameters, from several starts, whatever the objective."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from ppd_icl.errors import require
from ppd_icl.gp.objectives import Objective
from ppd_icl.kernels import GP, Kernel

# A free noise is bounded as a share of the amplitude, which keeps A solvable.
BOUNDS = {"lengthscale": (1e-3, 1e3), "amplitude": (1e-3, 1e3), "noise": (1e-4, 1e3)}

# (lengthscale / √d, noise / amplitude), from wiggly to nearly linear.
STARTS = ((0.04, 0.3), (0.2, 0.5), (1.0, 0.5), (4.0, 0.1))

# Each start gets a few iterations; those within this many nats of the best go on.
_SCOUTING_ITERATIONS, _CONTENDERS, _NATS = 15, 2, 20.0

# `refine` stops at a step that gains less than this.
_ENOUGH_NATS = 0.05

_FAILED = 1e12


@dataclasses.dataclass(frozen=True)
class Space:
    """The optimiser's vector θ: logarithms of what is free, and any prior mean.

    Attributes:
      groups: for each column, the index of its lengthscale.
      bounds: of each free hyperparameter, by name.
      spread: the unit of the amplitude and of the prior mean.
      constant: the prior sd of an unknown mean, if the kernel has one.
    """

    kernel: Kernel
    groups: tuple[int, ...]
    given: dict[str, Any]
    bounds: dict[str, tuple[float, float]]
    spread: float = 1.0
    constant: float = 0.0

    @property
    def names(self) -> list[tuple[str, int]]:
        count = {"lengthscale": max(self.groups) + 1}
        return [(name, i) for name in self.bounds for i in range(count.get(name, 1))]

    @property
    def ends(self) -> NDArray:
        return np.log([self.bounds[name] for name, _ in self.names])

    def at(self, theta: Any) -> tuple[GP, float]:
        """The GP, and the prior mean."""
        values, names = dict(self.given), np.array([name for name, _ in self.names])
        for name in self.bounds:
            own = np.exp(theta[names == name])
            values[name] = own if name == "lengthscale" else own[0]
        values["amplitude"] = values["amplitude"] * self.spread ** (
            "amplitude" in names
        )
        if "noise" in self.bounds:
            values["noise"] *= values["amplitude"]
        values["lengthscale"] = values["lengthscale"][np.array(self.groups)]
        mean = self.spread * np.log(values.pop("prior_mean", 1))
        return GP(**values, kernel=self.kernel), float(mean)

    def gradient(self, gp: GP, slopes: GP, in_mean: float) -> NDArray:
        """In θ, from the slopes in each hyperparameter."""
        in_noise = gp.noise * np.asarray(slopes.noise) * ("noise" in self.bounds)
        parts = {
            "lengthscale": np.bincount(
                self.groups, gp.lengthscale * np.asarray(slopes.lengthscale)
            ),
            "amplitude": gp.amplitude * np.asarray(slopes.amplitude) + in_noise,
            "noise": in_noise,
            "prior_mean": self.spread * in_mean,
        }
        return np.hstack([parts[name] for name in self.bounds])

    def start(self, lengthscale: float, noise: float) -> tuple[float, ...]:
        guess = {"lengthscale": lengthscale * len(self.groups) ** 0.5, "noise": noise}
        return tuple(np.log(guess.get(name, 1.0)) for name, _ in self.names)

    @property
    def starts(self) -> tuple[tuple, ...]:
        """Arguments of `start`."""
        return STARTS

    def place(self, theta: Any, x: NDArray) -> NDArray:
        """Coordinates to look for neighbours in. Before the fit θ is None."""
        gp, _ = self.at(np.zeros(len(self.names)) if theta is None else theta)
        return x / gp.lengthscale

    @property
    def moves_rows(self) -> bool:
        """Whether the fit can change which rows are near."""
        return "lengthscale" in self.bounds and max(self.groups) > 0


def _in_theta(
    objective: Objective, space: Space, theta: NDArray
) -> tuple[float, NDArray]:
    gp, mean = space.at(theta)
    value, *slopes = objective(gp, mean)
    gradient = space.gradient(gp, *slopes)  # type: ignore[arg-type]
    if not np.isfinite(value + gradient.sum()):
        return _FAILED, np.zeros_like(theta)
    return value, gradient


def descend(
    objective: Objective, space: Space, theta: Any, iterations: int, precision: float
) -> optimize.OptimizeResult:
    """L-BFGS, until a step gains less than `precision` of the value."""
    return optimize.minimize(
        functools.partial(_in_theta, objective, space),
        np.asarray(theta),
        method="L-BFGS-B",
        jac=True,
        bounds=space.ends,
        options={"maxiter": iterations, "ftol": precision, "maxcor": 30},
    )


def refine(
    objective: Objective, sample: Objective, share: float, space: Space, theta: NDArray
) -> tuple[NDArray, float]:
    """θ and its value, in few calls of a costly objective, from a sample's optimum.

    The steps are taken in coordinates in which the sample's curvature is 1. A ridge
    then takes no more of them than a round valley does.

    Args:
      share: of the objective's terms that the sample has.
    """
    slopes = functools.partial(_in_theta, sample, space)
    hessian = np.atleast_2d(optimize.approx_fprime(theta, lambda t: slopes(t)[1], 1e-3))
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / (2 * share))
    axes, seen = axes / np.maximum(abs(curvatures), 1) ** 0.5, []

    def whitened(u: NDArray) -> tuple[float, NDArray]:
        point = np.clip(theta + axes @ u, *space.ends.T)
        value, gradient = _in_theta(objective, space, point)
        seen.append((point, value))
        return value, gradient @ axes

    optimize.minimize(
        whitened,
        np.zeros(len(theta)),
        method="SLSQP",
        jac=True,
        constraints=optimize.LinearConstraint(axes, *(space.ends - theta[:, None]).T),
        options={"maxiter": 20, "ftol": _ENOUGH_NATS},
    )
    return min(seen, key=lambda pair: pair[1])


def search(
    make: Callable[[], Objective],
    space: Space,
    more_starts: Sequence[tuple[float, float]] = (),
    precision: float = 1e-8,
) -> optimize.OptimizeResult:
    """`make` gives each start an objective, which may remember its earlier calls."""
    scouts = []
    for theta in dict.fromkeys(
        space.start(*pair) for pair in (*space.starts, *more_starts)
    ):
        objective = make()
        found = descend(objective, space, theta, _SCOUTING_ITERATIONS, precision)
        scouts.append((found, objective))
    scouts.sort(key=lambda scout: scout[0].fun)
    finished = [
        found if found.success else descend(objective, space, found.x, 200, precision)
        for found, objective in scouts[:_CONTENDERS]
        if found.fun < scouts[0][0].fun + _NATS
    ]
    best = min(finished, key=lambda found: found.fun)
    require(
        best.fun < _FAILED,
        "the likelihood of the data is not a number at any start; give a larger noise, "
        "or check a kernel or a likelihood of your own",
    )
    return best
