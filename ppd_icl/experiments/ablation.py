"""The adaptive estimator with some of its parts left out."""

import dataclasses

from ppd_icl.errors import require, require_choice
from ppd_icl.estimators.adaptive import AdaptiveRegressor
from ppd_icl.predictor.adaptive.candidates import Parts

# What `without` may name: each member, each kind of head, the spread, and the discount
# on outlying rows.
PARTS = (*Parts.members, *Parts.heads, "spread", "discount")


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Ablated(AdaptiveRegressor):
    """An `AdaptiveRegressor` in which each part can be turned off.

    Args:
      averaging: over the hyperparameters. Without it they stay at their mode.
      members: all, with a transform. Without them there is one RBF, with none.
      attention: to the rows left out, by the spread, the heads and the discount.
        Without it the answer is a mixture of two Student's t.
      without: single parts to leave out, from `PARTS`.
    """

    averaging: bool = True
    members: bool = True
    attention: bool = True
    without: tuple[str, ...] = ()

    def _parts(self) -> Parts:
        for name in self.without:
            require_choice("part", name, PARTS)
        parts = PARTS if self.attention else Parts.members
        kept = [name for name in parts if name not in self.without]
        members = [
            k for k in (Parts.members if self.members else ["turned"]) if k in kept
        ]
        require(members, "every member is left out; keep one")
        return Parts(
            members=tuple(members),
            heads=tuple(k for k in Parts.heads if k in kept),
            transform=self.members,
            averaging=self.averaging,
            spread="spread" in kept,
            discount="discount" in kept,
        )
