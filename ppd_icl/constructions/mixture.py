"""Hyperparameters inferred in context: one head for each setting.

    log p(y | h) = −½ yᵀA⁻¹y − ½ log det A + const

Each head runs conjugate gradients on k, on y, and on ±1 probes z. The first gives
(μ_h, τ_h) and the second yᵀA⁻¹y. The third gives log det A = E zᵀ log(A) z, by

    log λ = ∫ (1/(1 + u) − 1/(λ + u)) du ≈ SPACING · Σ_u u (1/(1 + u) − 1/(λ + u))

since the scalars α, β and γ = ‖r‖² of that run give Σ = zᵀ(A + u)⁻¹z for every u:

    v = 1 + αe;   Σ += αζ²γ/v;   ζ /= v;   e = u + βe/v      from e = u, ζ = 1

Channels of different settings, probes and shifts never meet before the readout.
So the weights are written for one of each, and `vmap` lays them side by side.
"""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl.constructions import readout
from ppd_icl.constructions.conjugate_gradient import step_layers
from ppd_icl.constructions.record import Build, declare, solver_steps
from ppd_icl.distributions import Mixture, Normal, mix
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.tasks import Context
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import (
    Head,
    Layer,
    Output,
    Transformer,
    moments,
    repeat,
)

SPACING = 1.5
SHIFTS = np.exp(np.arange(-18, 21.1, SPACING)).tolist()
PROBES = 16

_SOLVERS = tuple(name + suffix for suffix in ("_y", "_z") for name in "arpq")
_SCALARS = ("beta", "gamma", "e", "v", "zeta2", "alpha_zeta2", "sum", "fit", "norm")


def _together(*layers: Layer) -> Layer:
    heads = tuple(head for layer in layers for head in layer.heads)
    return Layer(heads, {k: v for layer in layers for k, v in layer.residual.items()})


def _over_v(to: str, source: str, times: str | None = None) -> Head:
    """The token-wise term source · times / v."""
    gate = {to: {times: 1}} if times else {}
    return Head(skip={to: {source: 1}}, gate=gate, sink={"v": 1})


def _quadrature_layers(shift: Any) -> list[Layer]:
    """The scalar recurrence, beside a step's three layers and in a fourth."""
    guard = ("r_z", "probe")
    beta = Head({"beta": {"r_z": -1}}, mass={"p_z": 1}, score="q_z", guard=guard)
    alpha = Head(
        {"v": {"r_z": 1}, "alpha_zeta2": {"r_z": 1}},
        gate={"v": {"e": 1}, "alpha_zeta2": {"zeta2": 1}},
        mass={"q_z": 1},
        score="p_z",
        guard=guard,
    )
    gamma = Head({"gamma": {"r_z": 1}}, score="r_z")
    shrink = _over_v("zeta2", "zeta2")  # Twice a step, for ζ² /= v².
    return [
        Layer((beta, shrink), {"beta": {}, "zeta2": {}}),
        Layer((_over_v("e", "e", "beta"),), {"e": {"one": shift}}),
        Layer((alpha, gamma), {"v": {"one": 1}, "alpha_zeta2": {}, "gamma": {}}),
        Layer((_over_v("sum", "alpha_zeta2", "gamma"), shrink), {"zeta2": {}}),
    ]


@declare(mixes=True, trainable=False, float32_depth=0)
def mixture_head(gp: GP, depth: int, shift: Any) -> Transformer:
    """The weights for one setting and one shift; the context brings a `probe`.

    Besides the moments it reads out `fit` = yᵀA⁻¹y, and `log_det`, this shift's
    share of zᵀ log(A) z.

    Args:
      gp: the hyperparameters.
      depth: L, the number of layers with kernel attention.
      shift: u, the number added to A's diagonal for one term of log det A.
    """
    *beside, last = _quadrature_layers(shift)
    solvers = [("kernel", ""), ("label", "_y"), ("probe", "_z")]
    step = map(_together, beside, *(step_layers(gp, *solver) for solver in solvers))
    solver = repeat([*step, last], solver_steps(depth))
    channels = "p", "q", "probe", *_SOLVERS, *_SCALARS
    weights = readout.calibrated(gp, solver, channels, start=("r",))
    begin = {"r_y": "label", "r_z": "probe", "v": "one", "zeta2": "one"}
    totals = (
        Head({"fit": {"label": 1}}, score="a_y"),
        Head({"norm": {"probe": 1}}, score="probe"),
    )
    log_det = {"norm": SPACING * shift / (1 + shift), "sum": -SPACING * shift}
    first = repeat([Layer(residual={to: {z: 1} for to, z in begin.items()})])
    blocks = first, *weights.blocks, repeat([Layer(totals)])
    rows = weights.readout | {"fit": {"fit": 1.0}, "log_det": log_det}
    return dataclasses.replace(weights, blocks=blocks, readout=rows)


def rademacher(n: int, count: int) -> Array:
    """[count, n] fixed signs; a longer context extends them, so padding is neutral."""
    bits = jax.random.bits(jax.random.key(0), (n, count), jnp.uint32)
    return jnp.where(bits.T & 1, 1.0, -1.0)


def heads(
    settings: GP,
    depth: int,
    context: Context,
    queries: Array,
    probes: Array | None = None,
    build: Build = mixture_head,
) -> tuple[Array, Normal]:
    """Each setting's log marginal likelihood [H], up to a constant, and PPD [H, q].

    Args:
      settings: GPs stacked on a leading axis.
      probes: [count, n] vectors with E zzᵀ = I. They are the same for every
        setting, so most of their noise cancels in the weights.
      build: makes one lane's weights.
    """
    chex.assert_rank(settings.noise, 1)
    probes = rademacher(len(context.y), PROBES) if probes is None else probes

    def head(gp: GP) -> tuple[Array, Normal]:
        rows, jacobian = error_bars.scaled(gp, context)

        def lane(probe: Array, shift: Array) -> Output:
            probed = dataclasses.replace(rows, extra=rows.extra | {"probe": probe})
            return forward(build(gp, depth, shift), probed, queries)

        out = jax.vmap(jax.vmap(lane, (None, 0)), (0, None))(probes, jnp.array(SHIFTS))
        log_det = out.readout["log_det"][..., 0].sum(1).mean()
        out = jax.tree.map(lambda lanes: lanes[0, 0], out)
        return jacobian - (out.readout["fit"][0] + log_det) / 2, moments(out)

    return jax.lax.map(head, settings)


def mixture(settings: GP, depth: int, context: Context, queries: Array) -> Mixture:
    """The PPD under a uniform prior on H settings, from one head for each.

    Args:
      settings: H settings of the hyperparameters: a `GP` whose fields have a leading
        axis of H.
      depth: L, the number of layers with kernel attention.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].

    Returns:
      A mixture of H normal distributions for each query.
    """
    return mix(*heads(settings, depth, context, queries))
