"""A solver as a JAX function from a table's own features to its own labels."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from ppd_icl.distributions import Mixture, Normal
from ppd_icl.solvers.solver import Solver
from ppd_icl.tables.units import Units
from ppd_icl.transformer.weights import static


@struct.dataclass(eq=False)
class InUnits:
    """A solver between the table's units, as a JAX function of features [q, d].

    Attributes:
      added: the noise's variance for each setting, if it is included, [H].
      has_bars, dtype: whether the solver reads an error bar, and its precision.
    """

    solver: Solver
    units: Units
    added: NDArray
    has_bars: bool = static()
    dtype: np.dtype = static()

    def __call__(self, x: Array) -> Normal | Mixture:
        x = jnp.pad(self.units.features(x), ((0, 0), (0, int(self.has_bars))))
        found = self.solver(x.astype(self.dtype))
        f = jax.tree.map(jnp.atleast_3d, getattr(found, "parts", found))
        centre, scale = (
            jnp.reshape(a, (1, -1, 1))
            for a in (self.units.y_centre, self.units.y_scales)
        )
        variance = scale**2 * (f.variance + self.added[None, None])
        label = Normal(centre + scale * f.mean, variance)
        if hasattr(found, "parts"):  # A mixture has one target.
            return jax.tree.map(lambda a: a[:, 0], Mixture(found.weights, label))
        target = slice(None) if jnp.ndim(self.units.y_centre) else 0
        return jax.tree.map(lambda a: a[:, target, 0], label)
