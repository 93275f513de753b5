"""A weak prior on a table's hyperparameters, for when the rows are too few to set them.

On a few rows, the likeliest GP passes through the labels with almost no noise, and its
intervals are far too narrow. In standard units, the prior expects some noise, an
amplitude near the labels' own, and lengthscales near the rows' usual distance.
"""

import numpy as np
from numpy.typing import NDArray

from ppd_icl.fit.space import Space, role_of

# The prior sd of each role's logarithm. Other roles get no prior.
_SDS = {"lengthscale": 0.6, "amplitude": 1.0, "noise": 0.4, "correlation": 1.0}

# The prior's centre, as factors on the usual starts.
_LENGTHSCALE, _NOISE = 1.6, 0.5

# The prior is whole up to the first number of labels for each fitted value, and is gone
# at the second. From there on the fit is by the marginal likelihood alone.
_FADING = 5, 10


def weak_prior(space: Space, labels: int) -> tuple[NDArray, NDArray]:
    """The centre and the precision of a normal prior on θ, for so many labels."""
    sds = np.array([_SDS.get(role_of(name), np.inf) for name, _ in space.names])
    strength = np.interp(labels / len(sds), _FADING, (1, 0))
    return space.start(_LENGTHSCALE, _NOISE), np.diag(strength / sds**2)
