"""Brakhage's ν-method on Aa = k, under the calibrated readout.

    a_i = (1 + β_i) a_(i−1) − β_i a_(i−2) + ω_i D⁻¹(k − A a_(i−1))

D = diag(Σ_i |κ_ij| + σ²) puts the spectrum of D⁻¹A in (0, 1] for every data set,
so the coefficients need no training and no knowledge of n.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ppd_icl import kernels
from ppd_icl.constructions import readout, schedules
from ppd_icl.constructions.record import declare, solver_steps
from ppd_icl.constructions.richardson import attention_kernel
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Head, Layer, Transformer, repeat


def _start(gp: GP, depth: int, per_layer: bool) -> dict[str, Any]:
    """The ν schedule, except where falling scales did better on validation."""
    beta, step = schedules.nu_method(depth - 2)
    ones = scales = np.ones(depth - 2)
    if per_layer and not kernels.traits(gp.kernel).is_linear:
        beta, step, scales = 0.3 * ones, ones, np.linspace(1, 2, depth - 2)[::-1]
    start = {"step": step, "beta": beta, "feature_scales": 1 / gp.lengthscale}
    return start | ({"layer_scales": scales} if per_layer else {})


def _tuned(
    gp: GP, depth: int, feature_scales: Any, layer_scales: Any = None, **rest: Any
) -> Transformer:
    scales = None if layer_scales is None else jnp.outer(layer_scales, feature_scales)
    return momentum(gp, depth, scales=scales, **rest)


@declare(calibrated=True, start=_start, tuned=_tuned)
def momentum(
    gp: GP,
    depth: int,
    step: Any = None,
    *,
    normalize: bool = True,
    softmax: bool = False,
    nu: float = 1.0,
    beta: Any = None,
    scales: Any = None,
) -> Transformer:
    """Weights for `depth` − 2 steps of the ν-method, under the calibrated readout.

    Args:
      gp: the hyperparameters.
      depth: L, the number of layers with kernel attention.
      step: ω, one number or one for each step, in place of the ν-method's.
      normalize: False takes D = 1, and then ω must suit n.
      softmax: as for `richardson`.
      nu: ν, which sets the schedule of ω and β. From 0.5 to 1 works well.
      beta: β, in place of the ν-method's.
      scales: [depth − 2, d] feature scales. Each step then works on the system of its
        own kernel, and the readout alone sees the GP's.
    """
    steps = solver_steps(depth)
    nu_beta, nu_omega = schedules.nu_method(steps, nu)
    beta = nu_beta if beta is None else beta
    omega = nu_omega if step is None else step
    kernel, tied_gain = attention_kernel(gp, softmax, None)
    _, gain = attention_kernel(gp, softmax, scales)

    value, skip = {"a": -omega * gain}, {"a": -omega * gp.noise**2}
    gate = {}
    if scales is None:
        skip["kernel"] = omega
    else:
        # The query is a key too, and hands each token this step's own k. The
        # gate keeps the query's `a` at 0.
        value["is_query"] = omega * gain
        gate["a"] = {"one": 1, "is_query": -1}
    solve = Head(
        {"a": value},
        {"a": skip},
        gate,
        mass={"one": gain} if normalize else {},
        sink={"one": gp.noise**2} if normalize else {},
        absolute=normalize and not kernels.traits(kernel).is_positive,
        scales=scales,
        keys="context" if scales is None else "all",
    )
    carry = {"a": {"a": 1 + beta, "previous": -beta}, "previous": {"a": 1}}
    return readout.calibrated(
        GP(gp.lengthscale, tied_gain**0.5, gp.noise, kernel) if softmax else gp,
        repeat([Layer((solve,), carry)], steps),
        ("previous",) if scales is None else ("previous", "is_query"),
    )
