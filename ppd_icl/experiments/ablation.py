"""The adaptive estimator with some of its three parts left out."""

import dataclasses

import numpy as np

from ppd_icl.adaptive.design import Design
from ppd_icl.adaptive.labels import Labels
from ppd_icl.adaptive.search import Parts
from ppd_icl.estimators import ensemble
from ppd_icl.estimators.adaptive import AdaptiveRegressor
from ppd_icl.estimators.member import Member

# The sink takes all the attention, and the rest leave the member's normal as it is.
_IDLE = {"sink": 1e15, "tail": 1e-4, "factor": 1, "power": 1, "shift": 0}


def _inattentive(member: Member) -> Member:
    idle = member.head | {name: np.full(1, v, float) for name, v in _IDLE.items()}
    scales = dataclasses.replace(member, head=idle, factor=1.0).own[0].scale
    idle["factor"] = member.left_out.variance[:1] ** 0.5 / scales[0]
    return dataclasses.replace(member, head=idle)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Ablated(AdaptiveRegressor):
    """An `AdaptiveRegressor` in which each part can be turned off.

    Args:
      averaging: over the hyperparameters. Without it they stay at their mode.
      members: three, with transforms. Without them there is one RBF, with none.
      attention: to the residuals. Without it each member's answer is normal.
    """

    averaging: bool = True
    members: bool = True
    attention: bool = True

    def _ensemble(
        self, design: Design, labels: Labels, neighbors: int | None, seed: int
    ) -> ensemble.Ensemble:
        found = ensemble.fit(
            design, labels, neighbors, seed, Parts(self.averaging, self.members)
        )
        if self.attention:
            return found
        return ensemble.stacked(list(map(_inattentive, found.members)))
