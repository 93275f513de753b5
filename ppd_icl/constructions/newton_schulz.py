"""Newton–Schulz iteration on a square root of A⁻¹: depth log n, and a cache.

Token j holds z_j, row j of a matrix Z. From z_j = e_j/√D_j, with D_j = Σ_i |A_ij|, a
step is one kernel layer and one linear layer:

    m_j ← σ² z_j + Σ_i κ(x_i, x_j) z_i
    z_j ← √g (3/2 z_j − g/2 Σ_i ⟨z_j, z_i⟩ m_i)

It maps each eigenvalue λ of M = ZᵀAZ to gλ(3 − gλ)²/4, so M rises to I and ZZᵀ to A⁻¹.
The query then attends once, and no row ever attends to it:

    w = Σ_i κ(x_i, x*) z_i      μ_L = Σ_i ⟨w, z_i⟩ y_i      τ_L = k** + σ² − ‖w‖²

A later span of rows first gets its W as queries would. Its steps then work on
A − WWᵀ, and the earlier rows gain its places: z_i ← z_i − Σ_j ⟨z_i, w_j⟩ z_j.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ppd_icl import bounds
from ppd_icl.constructions.record import declare, solver_steps
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Head, Layer, Transformer, repeat

# The bound on n that the gains are made for, unless another is given.
ROWS = 1024


def gains_for(low: Any, steps: int) -> jax.Array:
    """g for each step, for a spectrum from `low` to 1."""
    return jax.lax.scan(
        lambda low, _: bounds.newton_schulz_step(low), low, length=steps
    )[1]


def correction(g: Any) -> Layer:
    """A step's second layer, once `m` holds AZ."""
    correct = Head({"z": {"m": -(g**1.5) / 2}}, score=("z", "z"))
    return Layer((correct,), {"z": {"z": 1.5 * g**0.5}})


def query_layers(gp: GP, labels: str = "label") -> list[Layer]:
    """The query's two layers, once ZZᵀ ≈ A⁻¹. They leave the moments of f."""
    attend = (
        Head({"w": {"z": gp.amplitude**2}}),
        Head({"variance": {"one": gp.amplitude**2}}, keys="query"),
    )
    moments = (
        Head({"mean": {labels: 1}}, score=("w", "z")),
        Head({"variance": {"one": -1}}, score=("w", "w"), keys="query"),
    )
    return [Layer(attend), Layer(moments)]


@jax.jit(static_argnames="steps")
def _gains(gp: GP, steps: int, rows: Any) -> jax.Array:
    """For a spectrum from σ²/(nα² + σ²) to 1, or as much as the steps can lift."""
    low = gp.noise**2 / (rows * gp.amplitude**2 + gp.noise**2)
    return gains_for(jnp.maximum(low, min(10 * 6.75**-steps, 0.5)), steps)


def _start(gp: GP, depth: int, per_layer: bool) -> dict[str, Any]:
    return {"gains": _gains(gp, depth - 2, ROWS)}


def _sufficient_depth(condition: float) -> int:
    return bounds.newton_schulz_depth(bounds.Spectrum(1 / condition, 1), 1e-15)


@declare(whitens=_sufficient_depth, start=_start)
def newton_schulz(
    gp: GP, depth: int, *, gains: Any = None, rows: Any = ROWS, span: int | None = None
) -> Transformer:
    """Weights that read the rows once, and then answer each query in two layers.

    They take `depth` − 2 Newton–Schulz steps towards a square root of A⁻¹. Four of
    their channels are n numbers wide.

    Args:
      gp: the hyperparameters.
      depth: kernel-attention layers for one span of rows and a query.
      gains: g, [depth − 2], in place of the schedule's.
      rows: the most rows in a span, which sets the schedule. More rows still converge,
        later. A kernel that exceeds 1 needs this multiplied by its largest value.
      span: read the rows this many at a time, which costs n³ operations in all in place
        of 6n³ a step. Each span must then have the depth to converge.
    """
    steps, signal, noise = solver_steps(depth), gp.amplitude**2, gp.noise**2
    g = _gains(gp, steps, rows) if gains is None else gains
    place = Head(
        skip={"z": {"position": 1}},
        mass={"one": signal},
        sink={"one": noise},
        absolute=True,
        root=True,
    )
    multiply = Head({"m": {"z": signal}}, skip={"m": {"z": noise}})

    # These three join a span to those before it.
    look_back = Head({"w": {"z": signal}}, keys="earlier")
    discount = Head({"m": {"z": -1}}, score=("w", "w"))
    extend = Head({"z": {"z": -1}}, score=("z", "w"))

    first = Layer((place, look_back) if span else (place,))
    step = [
        Layer((multiply, discount) if span else (multiply,), {"m": {}}),
        correction(g),
    ]
    blocks = [
        repeat([first], frozen=True, on="context"),
        repeat(step, steps, on="context"),
    ]
    if span:
        blocks.append(repeat([Layer((extend,))], frozen=True, on="earlier"))

    return Transformer(
        blocks=(*blocks, repeat(query_layers(gp), frozen=True, on="query")),
        readout={"mean": {"mean": 1.0}, "variance": {"variance": 1.0, "one": noise}},
        scales=gp.scales,
        kernel=gp.kernel,
        channels=("one", "label", "position", "z", "m", "w", "mean", "variance"),
        wide=("position", "z", "m", "w"),
        span=span,
    )
