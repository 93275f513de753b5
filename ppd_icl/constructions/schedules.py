"""Step sizes that can be written down, for a spectrum inside (0, 1]."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ppd_icl.errors import require


def nu_method(steps: int, nu: float = 1.0) -> tuple[NDArray, NDArray]:
    """Brakhage's momenta β_i and step sizes ω_i, for i = 1..steps."""
    require(nu > 0, f"nu is {nu}; use a positive number, such as 1")
    i = np.arange(1.0, steps + 1)
    common = (2 * i + 2 * nu - 1) / ((i + 2 * nu - 1) * (2 * i + 4 * nu - 1))
    # β_1 is 0 by definition; at ν = ½ the formula would give 0/0.
    beta = common * (i - 1) * (2 * i - 3) / np.where(i > 1, 2 * i + 2 * nu - 3, 1)
    return beta, 4 * common * (i + nu - 1)


def nu_steps(steps: int, nu: float = 1.0) -> NDArray:
    """Step sizes with no momentum that end at the ν-method's polynomial.

    They are the reciprocals of its roots. Leja order, each root the farthest from
    those before it, keeps the partial products within range.
    """
    require(nu > 0, f"nu is {nu}; use a positive number, such as 1")
    roots = (1 - special.roots_jacobi(steps, 2 * nu - 0.5, -0.5)[0]) / 2
    order, log_distance = [int(np.argmax(roots))], np.zeros(steps)
    with np.errstate(divide="ignore"):
        while len(order) < steps:
            log_distance += np.log(np.abs(roots - roots[order[-1]]))
            order.append(int(np.argmax(log_distance)))
    return 1 / roots[order]
