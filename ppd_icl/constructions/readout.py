"""The layers around a solver: the first one, and the calibrated readout.

For any a that does not depend on y, with r = k − Aa,

    μ_L = aᵀy    and    τ_L = k** + σ² − aᵀ(k + r) = Var(y* − μ_L) under the prior.

So intervals have their nominal coverage over the prior, whatever found a.
"""

from typing import Any

from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Block, Head, Layer, Transformer, repeat


def first_layer(gain: Any, into: tuple[str, ...] = ("kernel",)) -> Layer:
    """The query, whose label is 1, is the only key: token j receives κ(x_j, x*)."""
    return Layer((Head({to: {"label": gain} for to in into}, keys="query"),))


def residual_layer(gp: GP, of: str = "kernel") -> Layer:
    """r ← k − Aa afresh, so a solver's own rounding is not taken on trust."""
    times_a = Head({"r": {"a": -(gp.amplitude**2)}}, {"r": {"a": -(gp.noise**2)}})
    return Layer((times_a,), residual={"r": {of: 1}})


def solver_steps(depth: int) -> int:
    """Depth L leaves L − 2 steps between the first layer and the readout."""
    require(depth >= 3, f"depth is {depth}; the calibrated readout needs at least 3")
    return depth - 2


def calibrated(
    gp: GP, solver: Block, channels: tuple[str, ...] = (), start: tuple[str, ...] = ()
) -> Transformer:
    """A transformer around a solver that leaves a ≈ A⁻¹k in the channel `a`.

    Args:
      channels: those that the solver uses besides `kernel`, `a` and `r`.
      start: those that begin as a copy of k.
    """
    moments = Head(
        {"mean": {"label": 1}, "variance": {"kernel": -1, "r": -1}},
        skip={"variance": {"kernel": 1, "one": gp.noise**2}},
        score="a",
    )
    first = first_layer(gp.amplitude**2, ("kernel", *start))
    return Transformer(
        blocks=(
            repeat([first], frozen=True),
            solver,
            repeat([residual_layer(gp), Layer((moments,))], frozen=True),
        ),
        readout={"mean": {"mean": 1.0}, "variance": {"variance": 1.0}},
        scales=gp.scales,
        kernel=gp.kernel,
        channels=("one", "label", "kernel", "a", "r", *channels, "mean", "variance"),
    )
