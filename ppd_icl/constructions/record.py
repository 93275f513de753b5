"""What a construction is, and what it can do. Nothing asks what it is called."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.transformer.weights import Transformer

Build = Callable[..., Transformer]
Declared = TypeVar("Declared", bound=Build)


@dataclasses.dataclass(frozen=True)
class Construction:
    """A function `(gp, depth) -> Transformer`, and what `declare` said of it."""

    build: Build
    calibrated: bool = False
    can_stop: bool = False
    whitens: Callable[[float], int] | None = None
    mixes: bool = False
    approximates: bool = False
    fits: bool = False
    shallowest: int = 2
    trainable: bool = True
    start: Callable[[GP, int, bool], dict[str, Any]] | None = None
    tuned: Build | None = None
    stable_step: float = math.inf
    float32_depth: float = math.inf
    limit: Build | None = None

    @classmethod
    def of(cls, build: Build) -> "Construction":
        return cls(build, **getattr(build, "declared", {}))

    @property
    def least_depth(self) -> int:
        has_readout = self.calibrated or self.whitens or self.mixes
        return max(self.shallowest, 3 if has_readout else 2)

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.build).parameters


def solver_steps(depth: int) -> int:
    """Depth L leaves L − 2 steps between the first layer and the readout."""
    require(
        depth >= 3, f"depth is {depth}; the first layer and the readout need at least 3"
    )
    return depth - 2


def declare(**facts: Any) -> Callable[[Declared], Declared]:
    """A decorator that says what a construction `(gp, depth) -> Transformer` is.

    Args:
      facts: any of the keywords below.
      calibrated: it returns what `calibrated` makes. Its answers then certify
        themselves, and it can train under the `pinsker` loss.
      can_stop: it is calibrated, its steps are all alike, and they keep k − Aa in the
        channel `r`. Each query then stops by itself.
      whitens: it takes `rows` and `span`, leaves ZᵀAZ ≈ I in `z`, and ends with
        `newton_schulz`'s last block. The value maps a condition number to a depth.
      mixes: it is one head of a mixture, as `mixture_head` is.
      approximates: it takes `likelihood`, `tolerance` and `stops`, and reads out f and
        `unsettled`, as `expectation_propagation` does. Others assume normal noise.
      fits: its layers find the hyperparameters, as those of `empirical_bayes` do. It
        takes that function's `growth`, `tolerance` and `stops`, and ends with its last
        block. Its depth counts rounds.
      shallowest: the least depth that it takes.
      trainable: False if its gradients cannot be trusted.
      start: `(gp, depth, per_layer) -> {keyword: array}`, the arguments that training
        moves. `per_layer` says that each layer may have feature scales of its own. If
        it also takes `gentle`, the `robust` preset passes True, for smaller steps.
      tuned: the function that takes those arguments, if not the construction itself.
      stable_step: it diverges once `step` times A's top eigenvalue reaches this.
      float32_depth: beyond this depth it needs float64.
      limit: a construction that reaches the same answer in far fewer layers. The
        estimator runs that one when the depth is automatic.
    """

    def attach(build: Declared) -> Declared:
        Construction(build, **facts)  # Refuses an unknown fact.
        build.declared = facts  # type: ignore[attr-defined]
        return build

    return attach
