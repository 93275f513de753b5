"""Jacobi iteration on Aa = k under the calibrated readout.

    a ← a + D⁻¹(k − Aa),    D = diag(Σ_i |κ_ij| + σ²)

It is the simplest solver, and gains the least from each layer.
"""

from ppd_icl.constructions.momentum import momentum
from ppd_icl.constructions.newton_schulz import newton_schulz
from ppd_icl.constructions.record import declare
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Transformer


# It needs thousands of steps to converge. Newton–Schulz doubles them in one.
@declare(calibrated=True, limit=newton_schulz)
def jacobi(gp: GP, depth: int) -> Transformer:
    """Weights for `depth` − 2 steps of a ← a + D⁻¹(k − Aa), the simplest solver.

    Args:
      gp: the hyperparameters.
      depth: L, the number of layers with kernel attention; at least 3.
    """
    return momentum(gp, depth, step=1.0, beta=0.0)
