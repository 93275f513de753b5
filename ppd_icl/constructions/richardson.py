"""The paper's construction: each layer is one Richardson step (Theorem 3.1).

For (u, v) = (`mean`, `label`) and (`reduction`, `kernel`), on every token j,

    u_j ← u_j + η (Σ_i κ(x_i, x_j)(v_i − u_i) − σ² u_j) / D_j

with D_j = 1, or Σ_i |κ(x_i, x_j)| + σ² when normalised. At the query u tends to
kᵀA⁻¹v, so μ_L = `mean` and τ_L = σ² + `kernel` − `reduction`.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppd_icl import kernels
from ppd_icl.constructions import readout, schedules
from ppd_icl.constructions.record import declare
from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Head, Layer, Transformer, repeat


def attention_kernel(gp: GP, softmax: bool, scales: Any) -> tuple[kernels.Kernel, Any]:
    """The score, and the gain that turns it into the GP's covariance.

    On unit-norm inputs with one ℓ, exp(xᵀx'/ℓ²) is the RBF kernel times e^(1/ℓ²).
    Dividing V and u by that constant is multiplying the skip and the sink by it.
    """
    if not softmax:
        return gp.kernel, gp.amplitude**2
    require(
        kernels.traits(gp.kernel).has_softmax,
        "softmax attention needs the rbf kernel; use it",
    )
    scales = gp.scales if scales is None else scales
    return kernels.exponential, gp.amplitude**2 * jnp.exp(-jnp.mean(scales**2, -1))


def _start(gp: GP, depth: int, per_layer: bool, gentle: bool = False) -> dict[str, Any]:
    """The ν schedule, except where rising scales did better on validation.

    The schedule's largest step grows like L², and amplifies any change in the inputs'
    density. So a `gentle` start uses rising scales more often, and a larger ν if deep.
    """
    nu = 3.0 if gentle and depth > 16 else 1.0
    step, scales = schedules.nu_steps(depth - 1, nu), np.ones(depth - 1)
    few_features = len(gp.lengthscale) <= (8 if gentle else 4)
    is_shallow = depth <= (8 if few_features else 4)
    if per_layer and is_shallow and not kernels.traits(gp.kernel).is_linear:
        step, scales = np.ones(depth - 1), np.linspace(1, 2, depth - 1)
    start = {"step": step, "skip_step": step, "noise": gp.noise}
    start["feature_scales"] = 1 / gp.lengthscale
    return start | ({"layer_scales": scales} if per_layer else {})


def _tuned(
    gp: GP,
    depth: int,
    feature_scales: Any,
    noise: Any,
    layer_scales: Any = None,
    **rest: Any,
) -> Transformer:
    scales = None if layer_scales is None else jnp.outer(layer_scales, feature_scales)
    gp = dataclasses.replace(gp, lengthscale=1 / feature_scales, noise=noise)
    return richardson(gp, depth, scales=scales, **rest)


# The ν schedule's large steps cost it its digits in deep float32 runs.
@declare(start=_start, tuned=_tuned, stable_step=2, float32_depth=128)
def richardson(
    gp: GP,
    depth: int,
    step: Any = "nu",
    *,
    normalize: bool = True,
    softmax: bool = False,
    nu: float = 1.0,
    skip_step: Any = None,
    scales: Any = None,
    sink: bool = True,
    normalize_first: bool = False,
) -> Transformer:
    """The paper's weights: one first layer, and `depth` − 1 Richardson steps.

    Args:
      gp: the hyperparameters.
      depth: L, the number of layers with kernel attention.
      step: η, as a number, one number for each step, or "nu" for the ν schedule.
        Normalised, every constant in (0, 2) converges. Unnormalised, it must be under
        `bounds.admissible_step`, which falls like 1/n.
      normalize: divide each step by D, the token's total attention plus σ².
      softmax: score exp(xᵀx'/ℓ²). It needs unit-norm inputs and a single ℓ.
      nu: ν of the schedule. A larger one takes smaller steps.
      skip_step: η in S, if it is to differ from η in V.
      scales: [depth − 1, d] feature scales for the steps, in place of 1/ℓ.
      sink: False leaves σ² out of D, which diverges far from the data.
      normalize_first: True divides the first layer too, which spoils the variance. This
        and `sink` exist for the ablation.
    """
    require(depth >= 2, f"depth is {depth}; richardson needs at least 2")
    if isinstance(step, str):
        require(step == "nu", f"unknown step {step!r}; give a number or 'nu'")
        require(normalize, "the ν schedule needs normalisation; give a constant step")
        step = schedules.nu_steps(depth - 1, nu)
    kernel, first_gain = attention_kernel(gp, softmax, None)
    _, gain = attention_kernel(gp, softmax, scales)
    eta = step * gain
    decay = (step if skip_step is None else skip_step) * gp.noise**2

    solve = Head(
        value={
            "mean": {"label": eta, "mean": -eta},
            "reduction": {"kernel": eta, "reduction": -eta},
        },
        skip={"mean": {"mean": -decay}, "reduction": {"reduction": -decay}},
        mass={"one": gain} if normalize else {},
        sink={"one": gp.noise**2} if normalize and sink else {},
        absolute=normalize and not kernels.traits(kernel).is_positive,
        scales=scales,
    )
    first = readout.first_layer(first_gain)
    if normalize_first:
        first = Layer((dataclasses.replace(first.heads[0], mass={"one": first_gain}),))
    return Transformer(
        blocks=(repeat([first]), repeat([Layer((solve,))], depth - 1)),
        readout={
            "mean": {"mean": 1.0},
            "variance": {"one": gp.noise**2, "kernel": 1.0, "reduction": -1.0},
        },
        scales=gp.scales,
        kernel=kernel,
        channels=("one", "label", "kernel", "mean", "reduction"),
    )
