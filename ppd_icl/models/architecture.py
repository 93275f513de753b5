"""Everything about a model that is not a number in its variables."""

import dataclasses

from ppd_icl import constructions, kernels
from ppd_icl.errors import require, require_choice
from ppd_icl.gp.priors import TaskDistribution

PARAMETERIZATIONS = ("fixed", "theory", "learnable", "dense")
HEADS = ("formula", "bounded", "mlp")
STARTS = ("fast", "paper")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A hashable description of a model; `jit` compiles once for each.

    Attributes:
      tasks: the distribution that the model is built and trained for.
      construction: a construction, `mixture`, or `pfn` for a standard network.
      parameterization: `fixed` trains nothing. `theory` trains the construction's
        arguments, `learnable` each weight that it returns and feature scales for
        each layer, and `dense` every channel-to-channel weight.
      head: how a trained model's moments become ψ. `formula` has two learned
        scales, `bounded` has none and keeps τ ≥ σ², and `mlp` is a network.
      step: a constant step in place of the start's schedule.
      start: `fast`, or the paper's: steps 0.01, scales 0.83, moved additively.
      sink, normalize_first: see `richardson`.
      width: of the `pfn`'s tokens.
    """

    tasks: TaskDistribution = TaskDistribution()
    construction: str | constructions.Construction = "richardson"
    depth: int = 32
    bins: int = 256
    parameterization: str = "learnable"
    normalize: bool = True
    softmax: bool = False
    head: str = "formula"
    step: float | None = None
    start: str = "fast"
    sink: bool = True
    normalize_first: bool = False
    width: int = 64

    def __post_init__(self) -> None:
        name = self.construction
        if name not in ("mixture", "pfn"):
            constructions.get(name)
        require_choice("parameterization", self.parameterization, PARAMETERIZATIONS)
        require_choice("head", self.head, HEADS)
        require_choice("start", self.start, STARTS)
        least = 3 if name in (*constructions.CALIBRATED, "mixture") else 2
        require(self.depth >= least, f"depth is {self.depth}; use at least {least}")
        require(self.bins >= 2, f"bins is {self.bins}; use at least 2")
        require(self.step is None or self.step > 0, "the step must be positive")
        require(
            self.width > 0 and self.width % 4 == 0,
            f"width is {self.width}; use a multiple of 4, the number of heads",
        )
        require(
            self.is_fixed or name not in ("conjugate_gradient", "mixture"),
            f"{name} has no reliable gradients; use parameterization=fixed, "
            "or train momentum",
        )
        require(
            not (self.is_fixed and (self.head == "mlp" or name == "pfn")),
            "an MLP head or a pfn must be trained; use parameterization=learnable",
        )
        require(
            name != "mixture" or self.tasks.prior == "mixture",
            "the mixture construction needs settings to mix; use prior=mixture",
        )
        if not self.has_steps:
            require(
                self.parameterization != "theory"
                and (self.normalize, self.softmax, self.step) == (True, False, None),
                "theory, step, softmax and normalize apply to richardson and "
                "momentum only; leave them out",
            )
        if self.softmax:
            gp = self.tasks.typical_gp()
            require(
                self.tasks.inputs == "unit_norm"
                and gp.kernel is kernels.rbf
                and len(set(gp.lengthscale)) == 1,
                "softmax attention needs the rbf kernel with one lengthscale, and "
                "inputs=unit_norm",
            )

    @property
    def is_fixed(self) -> bool:
        return self.parameterization == "fixed"

    @property
    def has_steps(self) -> bool:
        """Whether the construction takes step sizes and feature scales."""
        return self.construction in ("richardson", "momentum")
