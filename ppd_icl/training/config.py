"""The settings of a training run, and the presets."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import numpy as np
import optax

from ppd_icl import kernels, likelihoods
from ppd_icl.errors import InputError, require, require_choice
from ppd_icl.gp import simulators
from ppd_icl.gp.priors import TaskDistribution
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.models.architecture import STARTS, Architecture
from ppd_icl.support import naming
from ppd_icl.training import codecs
from ppd_icl.training.losses import LOSSES

# The published learning rate and steps, by (has a linear kernel, is theory).
_PAPER = {
    (True, True): (2e-4, 10_000),
    (True, False): (2e-4, 20_000),
    (False, True): (1e-3, 50_000),
    (False, False): (2e-4, 100_000),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """All that decides a run's result. Build one with `configure`.

    Attributes:
      n_min, n_max, n_law: the context size is `uniform` or `log_uniform` on this
        range. The second gives small contexts their share of a wide range.
      loss: a name, or a function `(output, task) -> [q]` of one task. `output` has
        `binned` and `continuous`.
      batch: tasks in a step.
      queries: queries in a task.
      optimizer: any of optax, with its own learning rate. By default Adam.
    """

    architecture: Architecture
    n_min: int
    n_max: int
    n_law: str
    loss: str | Callable[..., Any]
    steps: int
    batch: int
    queries: int
    learning_rate: float
    seed: int
    optimizer: optax.GradientTransformation | None = None

    def __post_init__(self) -> None:
        naming.resolve(self.loss, LOSSES, "loss")
        require_choice("n_law", self.n_law, ("uniform", "log_uniform"))
        for name in ("n_min", "steps", "batch", "queries", "learning_rate"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"{name} is {value}; use a positive number")
        require(
            self.n_min <= self.n_max,
            f"n_min ({self.n_min}) is above n_max ({self.n_max}); swap them",
        )
        require(0 <= self.seed < 2**31, f"seed is {self.seed}; use 0 to 2147483647")
        architecture, family = self.architecture, self.architecture.family
        construction = family.construction
        require(
            self.optimizer is None
            or isinstance(self.optimizer, optax.GradientTransformation),
            "the optimizer is not optax's; give one such as `optax.adamw(1e-3)`",
        )
        require(
            self.optimizer is None or not architecture.is_fixed,
            "a fixed model has nothing to optimise; leave the optimizer out",
        )
        require(
            not isinstance(architecture.construction, naming.StandIn),
            "this model was loaded without its construction; name that in allow, or "
            "configure a run with it",
        )
        require(
            architecture.is_fixed or not construction or construction.trainable,
            "this construction has no reliable gradients; use parameterization=fixed, "
            "or train momentum",
        )
        require(
            self.loss not in ("exact_bins", "tv", "kl", "pinsker")
            or architecture.tasks.has_truth(self.n_min, self.n_max),
            f"the {self.loss} loss needs the true PPD, and this prior has no closed "
            "form at these sizes; use loss=sampled_bin",
        )
        require(
            self.loss != "kl" or family.is_normal,
            "the closed-form KL needs a normal prediction; use loss=exact_bins",
        )
        is_calibrated = (
            construction and construction.calibrated and architecture.head != "mlp"
        )
        require(
            self.loss != "pinsker"
            or (is_calibrated and architecture.tasks.has_one_gp()),
            "the pinsker loss needs a construction declared calibrated, with no MLP "
            "head, on a prior with fixed hyperparameters; use loss=kl",
        )


def _preset(
    preset: str, architecture: Architecture
) -> tuple[str, int, int, int, float]:
    """The loss, the steps, the batch, the queries and the learning rate."""
    kind, family = architecture.parameterization, architecture.family
    if preset == "paper":
        kernel = kernels.traits(architecture.tasks.typical_gp().kernel)
        rate, steps = _PAPER[kernel.is_linear, kind == "theory"]
        return "sampled_bin", steps, 128, 1, rate
    # Shallow models start farther from their best and have cheaper steps.
    steps = min(max(8000 // architecture.depth, 250), 2000)
    rate = 0.05 if architecture.depth <= 8 else 0.03
    if preset == "robust" and architecture.depth > 16:
        rate = 0.02
    if family.schedule or kind == "dense":
        steps, rate = family.schedule or (20_000, 5e-3)
    elif kind == "theory" or not architecture.normalize:
        rate /= 2
    if architecture.tasks.simulator:  # Its queries may all share one draw of f.
        return "sampled_bin", steps, 32, 16, rate
    if not architecture.tasks.has_closed_form:  # Sampled labels are noisy.
        return "sampled_bin", steps, 4, 64, rate
    if preset == "robust":
        return "tv", steps, 8 if architecture.depth <= 4 else 4, 30, rate
    return "kl" if family.is_normal else "exact_bins", steps, 4, 30, rate


def _take(cls: type, settings: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    return {name: settings.pop(name) for name in names if name in settings}


def _with_defaults(name: str) -> nn.Module:
    try:
        return codecs.module_class(name)()
    except TypeError:
        raise InputError(
            f"the module {name} needs arguments; name an instance of it, or give its "
            "fields defaults"
        ) from None


def take_architecture(settings: dict[str, Any]) -> Architecture:
    """Removes the prior's and the architecture's from flat settings."""
    if settings.get("lengthscale") is not None:
        settings["lengthscale"] = tuple(map(float, np.ravel(settings["lengthscale"])))
    if isinstance(settings.get("likelihood"), dict):
        settings["likelihood"] = likelihoods.get(settings["likelihood"])
    if isinstance(module := settings.get("module"), dict):
        settings["module"] = codecs.decode(module)
    elif isinstance(module, str):
        found = naming.resolve(module, {}, "module")
        is_instance = isinstance(found, nn.Module)
        settings["module"] = found if is_instance else _with_defaults(module)
    settings.setdefault("tasks", TaskDistribution(**_take(TaskDistribution, settings)))
    return Architecture(**_take(Architecture, settings))


def configure(preset: str = "fast", **settings: Any) -> Config:
    """The settings of a training run. Those left out or None come from the preset.

    Besides the keywords below it takes the fields of `TaskDistribution`, such as
    `prior` and `d`, which describe the tasks.

    Args:
      preset: `fast`, `robust`, or `paper` for the published protocol.
      settings: any of the keywords below.
      construction: a name such as `richardson` or `pfn`, or `(gp, depth) ->
        Transformer`.
      module: a Flax module `(context, queries)`, in place of a construction.
      depth, bins: L, the layers with kernel attention, and C, the number of bins.
      parameterization: what is trained: `fixed`, `theory`, `learnable` or `dense`.
      head: `formula`, `bounded` or `mlp`.
      attention: `diagonal`, or `full` to train K and Q as two matrices.
      normalize, softmax, step, sink, normalize_first: as for `richardson`.
      start: a preset to take the start from, if not `preset`.
      width: of a `pfn`'s tokens.
      n_min, n_max, n_law: the context size is `uniform` or `log_uniform` on this range.
      loss: `kl`, `tv`, `exact_bins`, `sampled_bin`, `pinsker`, or `(output, task) ->
        [q]`.
      steps, batch, queries: steps in the run, tasks in a step, and queries in a task.
      learning_rate: Adam's, at its peak.
      optimizer: any of optax, in place of Adam.
      seed: of the tasks, and of any random start.
    """
    require_choice("preset", preset, STARTS)
    settings = {name: value for name, value in settings.items() if value is not None}
    settings.setdefault("start", preset)
    architecture = take_architecture(settings)
    require(
        not {"optimizer", "learning_rate"} <= set(settings),
        "an optimizer has its own learning rate; leave learning_rate out",
    )
    simulator = architecture.tasks.simulator
    rows = simulators.fixed_rows(simulator) if simulator else None
    n_min, n_max = (rows, rows) if rows else (64, 128)
    schedule = _preset(preset, architecture)
    config = Config(architecture, n_min, n_max, "uniform", *schedule, seed=0)
    config = dataclasses.replace(config, **_take(Config, settings))
    require(not settings, f"unknown settings {sorted(settings)}; check their spelling")
    return config


def _plain(value: Any) -> Any:
    if isinstance(value, Likelihood):
        return likelihoods.stored(value)
    if isinstance(value, optax.GradientTransformation):
        return "the user's own"
    if isinstance(value, nn.Module):
        try:
            return codecs.encode(value)
        except InputError:  # It still trains and resumes, from the object itself.
            return {"module": f"<unsaved>:{type(value).__qualname__}", "fields": {}}
    if callable(value):
        return naming.name_of(value)
    return list(value) if isinstance(value, tuple) else value


def flatten_architecture(architecture: Architecture) -> dict[str, Any]:
    flat = vars(architecture.tasks) | vars(architecture)
    return {name: _plain(value) for name, value in flat.items() if name != "tasks"}


def flatten(config: Config) -> dict[str, Any]:
    """The settings that `configure` turns back into this config, fit for JSON."""
    run = {k: _plain(v) for k, v in vars(config).items() if k != "architecture"}
    return flatten_architecture(config.architecture) | run
