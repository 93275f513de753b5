"""How a label comes from the function f. Solvers describe only f."""

from typing import Any

from flax import struct

from ppd_icl.distributions import Normal


@struct.dataclass
class Likelihood:
    """y = f + normal noise of this variance. With 0 it describes f itself."""

    variance: Any

    def predictive(self, f: Normal) -> Normal:
        """The distribution of a label, from that of f."""
        return Normal(f.mean, f.variance + self.variance)
