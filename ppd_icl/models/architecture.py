"""Everything about a model that is not a number in its variables."""

import dataclasses

import flax.linen as nn

from ppd_icl import kernels
from ppd_icl.errors import require, require_choice
from ppd_icl.models import families
from ppd_icl.models.family import Family
from ppd_icl.models.network import Network
from ppd_icl.models.settings import Settings
from ppd_icl.support import naming

PARAMETERIZATIONS = ("fixed", "theory", "learnable", "dense")
HEADS = ("formula", "bounded", "mlp")
STARTS = ("fast", "robust", "paper")


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    """Settings that go together, and the family that they choose."""

    def __post_init__(self) -> None:
        require(
            self.module is None or isinstance(self.module, nn.Module),
            f"the module is a {type(self.module).__name__}; give an instance of a "
            "`flax.linen.Module`",
        )
        construction = self.family.construction
        require_choice("attention", self.attention, ("diagonal", "full"))
        require(
            self.attention == "diagonal"
            or (construction and self.parameterization in ("learnable", "dense")),
            "full attention trains a construction's K and Q; use a construction, with "
            "parameterization=learnable or dense",
        )
        require(
            self.attention == "diagonal" or not (construction and construction.fits),
            "these layers find their own K and Q; use attention=diagonal",
        )
        require_choice("parameterization", self.parameterization, PARAMETERIZATIONS)
        require_choice("head", self.head, HEADS)
        require_choice("start", self.start, STARTS)
        self.family.check(self)
        require(self.depth >= 2, f"depth is {self.depth}; use at least 2")
        require(self.bins >= 2, f"bins is {self.bins}; use at least 2")
        require(self.step is None or self.step > 0, "the step must be positive")
        require(
            self.width > 0 and self.width % 4 == 0,
            f"width is {self.width}; use a multiple of 4, the number of heads",
        )
        require(
            not (self.is_fixed and self.head == "mlp"),
            "an MLP head must be trained; use parameterization=learnable",
        )
        if isinstance(self.construction, naming.StandIn):
            return  # The rest was checked when its weights were made.
        require(
            self.parameterization != "theory" or (construction and construction.start),
            "theory trains a construction's arguments, and this one declares none; "
            "use parameterization=learnable",
        )
        changed = {
            "normalize": not self.normalize,
            "softmax": self.softmax,
            "step": self.step,
        }
        for name in (name for name, value in changed.items() if value):
            require(
                construction and construction.takes(name),
                f"this construction takes no {name}; leave it out, or use richardson "
                "or momentum",
            )
        if self.softmax:
            gp = self.tasks.typical_gp()
            require(
                self.tasks.inputs == "unit_norm"
                and kernels.traits(gp.kernel).has_softmax
                and len(set(gp.lengthscale)) == 1,
                "softmax attention needs the rbf kernel with one lengthscale, and "
                "inputs=unit_norm",
            )

    @property
    def family(self) -> Family:
        if self.module is not None:
            return Network(self)
        return families.get(self.construction)
