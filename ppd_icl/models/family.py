"""A family of models: all that the loop, `evaluate` and `probe` need of one."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from ppd_icl.bins import Binned
from ppd_icl.constructions.record import Construction
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.errors import InputError
from ppd_icl.models.settings import Settings, Variables
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer


class HeadOutput(NamedTuple):
    """The bins, and the distribution that they were cut from, if there is one."""

    binned: Binned
    continuous: Normal | Mixture | None


class Family(Protocol):
    """A model is stored as its settings and its `params`, a dictionary of arrays.

    Attributes:
      construction: that writes the weights down, if one does.
      is_normal: it predicts one normal distribution, which the KL loss needs.
      schedule: the `fast` preset's steps and learning rate, if it has its own.
    """

    construction: Construction | None = None
    is_normal: bool = False
    schedule: tuple[int, float] | None = None

    def check(self, architecture: Settings) -> None:
        """Refuses settings that this family cannot take."""

    def init(self, model: Variables, key: Array) -> dict[str, Any]:
        """The first `params` of a model that has none yet."""

    def apply(
        self, model: Variables, context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        """The PPD at each query of one task."""

    def activations(
        self, model: Variables, context: Context, queries: Array
    ) -> list[Array]:
        """The query token before each layer and at the end, each [q, width]."""

    def weights(self, model: Variables) -> Transformer:
        raise InputError("this model is a Flax module; its weights are in `params`")
