"""The layers around a solver: the first one, and the calibrated readout.

For any a that does not depend on y, with r = k − Aa,

    μ_L = aᵀy    and    τ_L = k** + σ² − aᵀ(k + r) = Var(y* − μ_L) under the prior.

So intervals have their nominal coverage over the prior, whatever found a.
"""

import dataclasses
from typing import Any

import chex

from ppd_icl.errors import InputError
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Block, Head, Layer, Transformer, repeat


def first_layer(gain: Any, into: tuple[str, ...] = ("kernel",)) -> Layer:
    """The query, whose label is 1, is the only key: token j receives κ(x_j, x*)."""
    return Layer((Head({to: {"label": gain} for to in into}, keys="query"),))


def residual_layer(gp: GP, of: str = "kernel") -> Layer:
    """r ← k − Aa afresh, so a solver's own rounding is not taken on trust."""
    times_a = Head({"r": {"a": -(gp.amplitude**2)}}, {"r": {"a": -(gp.noise**2)}})
    return Layer((times_a,), residual={"r": {of: 1}})


def _last_block(gp: GP, added: Any) -> Block:
    moments = Head(
        {"mean": {"label": 1}, "variance": {"kernel": -1, "r": -1}},
        skip={"variance": {"kernel": 1, "one": added}},
        score="a",
    )
    return repeat([residual_layer(gp), Layer((moments,))], frozen=True)


def calibrated(
    gp: GP, solver: Block, channels: tuple[str, ...] = (), start: tuple[str, ...] = ()
) -> Transformer:
    """A transformer around a solver that leaves a ≈ A⁻¹k in the channel `a`.

    It adds the first layer, which puts k in `kernel`, and the calibrated readout. If
    the solver never reads `label`, intervals have their nominal coverage over the
    prior.

    Args:
      gp: the hyperparameters.
      solver: its layers, from `repeat`.
      channels: those that the solver uses besides `kernel`, `a` and `r`.
      start: those that begin as a copy of k.
    """
    first = first_layer(gp.amplitude**2, ("kernel", *start))
    return Transformer(
        blocks=(repeat([first], frozen=True), solver, _last_block(gp, gp.noise**2)),
        readout={"mean": {"mean": 1.0}, "variance": {"variance": 1.0}},
        scales=gp.scales,
        kernel=gp.kernel,
        channels=("one", "label", "kernel", "a", "r", *channels, "mean", "variance"),
    )


def require_calibrated(gp: GP, weights: Transformer) -> None:
    """Checks the declaration, since the certificate rests on it."""
    try:
        first, solver, _ = weights.blocks
        assert not solver.written & {"one", "label", "kernel", "mean", "variance"}
        expected = calibrated(gp, solver, start=tuple(first.written - {"kernel"}))
        chex.assert_trees_all_close(
            weights, dataclasses.replace(expected, channels=weights.channels)
        )
    except (AssertionError, ValueError):
        raise InputError(
            "the construction is declared calibrated, and is not; return "
            "`calibrated(gp, solver)` for the given gp, with a solver that writes "
            "only `a`, `r` and channels of its own"
        ) from None


def without_noise(gp: GP, weights: Transformer) -> Transformer:
    """Calibrated weights that read out the variance of f. To add σ² and then take it
    off would lose the digits of a small one."""
    return dataclasses.replace(
        weights, blocks=(*weights.blocks[:-1], _last_block(gp, 0))
    )
