"""Where the search for a formula's parameters starts, and how far it may go."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import signal

from ppd_icl.gp.formula import Formula, FormulaGP, Values
from ppd_icl.gp.search import BOUNDS, STARTS, Space

# By role. Roles other than the last two are searched in their logarithm.
ENDS = BOUNDS | {
    "amplitude": (1e-3, 100.0),
    "smoothness": (0.05, 100.0),
    "period": (1e-7, 100.0),
    "angle": (-2 * np.pi, 2 * np.pi),
    "correlation": (0.01, 0.9999),
}
_LINEAR = ("angle", "correlation")

# An unknown mean has this prior sd during the fit, in spreads of the labels.
WIDE = 10.0


class Parameter(NamedTuple):
    """A free vector.

    Attributes:
      starts: one for each variant of a start. A lengthscale's are factors.
      stretch: multiplies its θ, so that a step of 1 means as much for each.
    """

    name: str
    role: str
    size: int = 1
    starts: tuple[float, ...] = (1.0,)
    stretch: float = 1.0

    def theta(self, value: Any) -> Any:
        return self.stretch * (
            np.asarray(value) if self.role in _LINEAR else np.log(value)
        )

    def value(self, theta: NDArray) -> NDArray:
        return theta if self.role in _LINEAR else np.exp(theta / self.stretch)


def likely_periods(t: NDArray, y: NDArray, count: int = 3) -> list[float]:
    """The periodogram's highest peaks, after a cubic trend; then twice the first.

    Rows are binned on a grid finer than they are, so gaps and uneven steps do no harm.
    """
    if len(times := np.unique(t)) < 5:
        return [float(np.ptp(t)) or 1.0]
    span = np.ptp(t)
    spacing = max(float(np.median(np.diff(times))), span / 2**18)
    rest = y - np.polynomial.Polynomial.fit(t, y, 3)(t)
    binned = np.bincount(np.round(4 * (t - times[0]) / spacing).astype(int), rest)
    frequency, power = signal.periodogram(binned, 4 / spacing, nfft=8 * len(binned))
    peaks = signal.find_peaks(power)[0]
    peaks = peaks[(frequency[peaks] > 1.5 / span) & (frequency[peaks] < 0.5 / spacing)]
    highest = peaks[np.argsort(-power[peaks])[:count]]
    found = (1 / frequency[highest]).tolist() or [span / 4]
    return [*found, 2 * found[0]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormulaSpace(Space):
    """`bounds` are by role. The noise and the prior mean are as in any `Space`."""

    formula: Formula
    parameters: tuple[Parameter, ...]

    @property
    def _free(self) -> list[Parameter]:
        others = [Parameter(k, k) for k in ("noise", "prior_mean") if k in self.bounds]
        return [*self.parameters, *others]

    @property
    def names(self) -> list[tuple[str, int]]:
        return [(p.name, i) for p in self._free for i in range(p.size)]

    @property
    def ends(self) -> NDArray:
        return np.array(
            [p.theta(self.bounds[p.role]) for p in self._free for _ in range(p.size)]
        )

    def at(self, theta: Any) -> tuple[Any, float]:
        values: Values = dict(self.given)
        names = np.array([name for name, _ in self.names])
        for p in self._free:
            unit = self.spread if p.role == "amplitude" else 1.0
            values[p.name] = unit * p.value(theta[names == p.name])
        noise, mean = (np.ravel(values.pop(k, 1.0))[0] for k in ("noise", "prior_mean"))
        noise = noise * (
            self.formula.amplitude(values) if "noise" in self.bounds else 1
        )
        gp = FormulaGP(values, noise, self.formula, self.constant)
        return gp, float(self.spread * np.log(mean))

    def gradient(self, gp: Any, slopes: Any, in_mean: float) -> NDArray:
        in_noise = gp.noise * np.asarray(slopes.noise) * ("noise" in self.bounds)
        others = {"noise": in_noise, "prior_mean": self.spread * in_mean}

        def part(p: Parameter) -> Any:
            if p.role in others:
                return others[p.role]
            value, slope = gp.values[p.name], np.asarray(slopes.values[p.name])
            slope = slope if p.role in _LINEAR else slope * value / p.stretch
            # A free noise is a share of the amplitude, and moves with it.
            return (
                slope + (p.role == "amplitude") * in_noise * (value / gp.amplitude) ** 2
            )

        return np.hstack([part(p) for p in self._free])

    @property
    def starts(self) -> tuple[tuple, ...]:
        count = max(len(p.starts) for p in self._free)
        variants = [(*STARTS[1], k) for k in range(1, count)]
        # Beside a strong trend, a weak term's fine detail shows only under low noise.
        quiet = [(STARTS[0][0], 0.02)] * (len(self.formula.terms) > 1)
        return *STARTS, *variants, *quiet

    def start(
        self, lengthscale: float, noise: float, variant: int = 0
    ) -> tuple[float, ...]:
        factors = {"lengthscale": lengthscale * len(self.groups) ** 0.5, "noise": noise}
        thetas = (
            [p.theta(factors.get(p.role, 1) * p.starts[variant % len(p.starts)])]
            * p.size
            for p in self._free
        )
        return tuple(np.clip(np.hstack(list(thetas)), *self.ends.T))

    def place(self, theta: Any, x: NDArray) -> NDArray:
        theta = np.array(self.start(*STARTS[1])) if theta is None else theta
        kernel, features = self.formula.lift(self.at(theta)[0].values, x)
        return kernel.place(features)

    @property
    def moves_rows(self) -> bool:
        return bool(self.parameters)
