"""The bin head in the stock block: two sublayers leave ψ, and the words read it."""

from typing import Any

import numpy as np
from scipy import special

from ppd_icl.stock.program import ONE, Neuron, Slot, Term, combined, scaled
from ppd_icl.stock.translation import Translation

# The slots of ψ = (μ/τ, −1/(2τ)).
PSI = "ψ₁", "ψ₂"


def add(translated: Translation, noise: float, high: float) -> None:
    """Leaves ψ in the slots `PSI`. `noise` is σ², and τ is at most `high`."""
    program, finish = translated.program, translated.weights.finish
    mean, variance = (
        translated.sum_of(translated.weights.readout[k]) for k in ("mean", "variance")
    )
    scales = np.exp(finish.params.get("log_scale", np.zeros(2)) if finish else [0, 0])
    program.slots[PSI[0]] = Slot("ψ₁ = μ/τ, which the bins read")
    program.slots[PSI[1]] = Slot("ψ₂ = −1/(2τ), which the bins read")
    program.note = "the bin head: −1/(2τ), as a sum of silu curves"
    neurons = [
        Neuron(
            combined((-1 / width, variance), (knot / width, ONE)),
            ONE,
            PSI[1],
            -scales[1] / 2 * weight,
        )
        for knot, width, weight in reciprocal(finish, noise, high)
    ]
    program.fire(neurons, program.floor)
    program.note = "the bin head: μ/τ"
    product = program.times([Term(mean)], [Term({PSI[1]: 1.0})], "ψ₁")
    program.commit({PSI[0]: scaled(-2 * scales[0] / scales[1], product)})


def reciprocal(finish: Any, noise: float, high: float) -> list[tuple[float, ...]]:
    """(t, w, a), such that Σ a·silu((t − τ)/w) is 1/τ, after any floor on τ.

    The curves lie as densely as 1/τ bends. They die away as τ grows, so little cancels.
    With no floor the pole is rounded off, so a τ below 0 fails as in our own bin head.
    """
    has_floor = finish is not None and finish.floor is not None
    centre = float(finish.floor) if has_floor else 0.0
    unit = centre / float(finish.sharpness) if has_floor else noise / 500
    ends = np.arcsinh(np.array([-20 if has_floor else -500, (high - centre) / unit]))
    steps = np.arange(ends[0] - 0.5, ends[1] + 1.5, 0.25)
    knots, widths = centre + unit * np.sinh(steps), 0.3 * unit * np.cosh(steps)
    t = np.sinh(np.linspace(ends[0], ends[1], 2000))
    if has_floor:
        goal = 1 / (centre + unit * np.logaddexp(0, t))
        cares = 1 / goal
    else:
        goal = -np.expm1(-(t**2) / 16) / (unit * t)
        cares = unit * np.hypot(t, 4) * np.where(t > 10, 1, 1e-3)
    a = (knots[None] - (centre + unit * t)[:, None]) / widths[None]
    curves = a * special.expit(a) * cares[:, None]
    sizes = np.linalg.norm(curves, axis=0)
    weights = np.linalg.lstsq(curves / sizes, goal * cares, rcond=1e-7)[0] / sizes
    return list(zip(knots, widths, weights, strict=True))
