"""Conjugate gradients on Aa = k, under the calibrated readout.

From r = k and a = p = q = 0, a step is three layers; only the second costs n²:

    1.  p ← r − p ⟨q, r⟩ / ⟨q, p⟩
    2.  q ← A p
    3.  (a, r) ← (a, r) + (p, −q) ⟨p, r⟩ / ⟨p, q⟩

The ratios are linear attention, whose denominator reads the state.
"""

from ppd_icl.constructions import readout
from ppd_icl.constructions.record import declare, solver_steps
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Head, Layer, Transformer, repeat


def step_layers(gp: GP, source: str = "kernel", suffix: str = "") -> list[Layer]:
    """One step for the right-hand side `source`, on channels with that suffix."""
    a, r, p, q = (name + suffix for name in "arpq")
    guard = (r, source)
    conjugate = Head({p: {r: 1}}, gate={p: {p: -1}}, mass={p: 1}, score=q, guard=guard)
    multiply = Head({q: {p: gp.amplitude**2}}, skip={q: {p: gp.noise**2}})
    descend = Head(
        {a: {r: 1}, r: {r: 1}},
        gate={a: {p: 1}, r: {q: -1}},
        mass={q: 1},
        score=p,
        guard=guard,
    )
    return [
        Layer((conjugate,), residual={p: {r: 1}}),
        Layer((multiply,), residual={q: {}}),
        Layer((descend,)),
    ]


@declare(calibrated=True, can_stop=True, trainable=False)
def conjugate_gradient(gp: GP, depth: int) -> Transformer:
    """Weights that solve for each query by conjugate gradients.

    They take `depth` − 2 steps, in 3 · `depth` − 3 layers in all, and end with the
    calibrated readout.

    Args:
      gp: the hyperparameters.
      depth: L, the number of layers with kernel attention; at least 3.
    """
    solver = repeat(step_layers(gp), solver_steps(depth))
    return readout.calibrated(gp, solver, ("p", "q"), start=("r",))
