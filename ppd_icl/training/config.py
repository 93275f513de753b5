"""The settings of a training run, and the two presets."""

import dataclasses
import math
from typing import Any

import numpy as np

from ppd_icl import likelihoods, naming
from ppd_icl.errors import require, require_choice
from ppd_icl.gp import priors
from ppd_icl.gp.priors import TaskDistribution
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.models.architecture import STARTS, Architecture
from ppd_icl.training.losses import LOSSES

# The published learning rate and steps, by (is BLR, is theory).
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
      batch: tasks in a step.
      queries: queries in a task.
    """

    architecture: Architecture
    n_min: int
    n_max: int
    n_law: str
    loss: str
    steps: int
    batch: int
    queries: int
    learning_rate: float
    seed: int

    def __post_init__(self) -> None:
        require_choice("loss", self.loss, LOSSES)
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
            architecture.is_fixed or not construction or construction.trainable,
            "this construction has no reliable gradients; use parameterization=fixed, "
            "or train momentum",
        )
        require(
            architecture.tasks.has_closed_form or self.loss == "sampled_bin",
            f"the {self.loss} loss needs the true PPD, and this prior has no closed "
            "form; use loss=sampled_bin",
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
        is_blr = architecture.tasks.prior_function is priors.blr
        rate, steps = _PAPER[is_blr, kind == "theory"]
        return "sampled_bin", steps, 128, 1, rate
    # Shallow models start farther from their best and have cheaper steps.
    steps = min(max(8000 // architecture.depth, 250), 2000)
    rate = 0.05 if architecture.depth <= 8 else 0.03
    if family.schedule or kind == "dense":
        steps, rate = family.schedule or (20_000, 5e-3)
    elif kind == "theory" or not architecture.normalize:
        rate /= 2
    if not architecture.tasks.has_closed_form:  # Sampled labels are noisy.
        return "sampled_bin", steps, 4, 64, rate
    return "kl" if family.is_normal else "exact_bins", steps, 4, 30, rate


def _take(cls: type, settings: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    return {name: settings.pop(name) for name in names if name in settings}


def take_architecture(settings: dict[str, Any]) -> Architecture:
    """Removes the prior's and the architecture's from flat settings."""
    if settings.get("lengthscale") is not None:
        settings["lengthscale"] = tuple(map(float, np.ravel(settings["lengthscale"])))
    if isinstance(settings.get("likelihood"), dict):
        settings["likelihood"] = likelihoods.get(settings["likelihood"])
    settings.setdefault("tasks", TaskDistribution(**_take(TaskDistribution, settings)))
    return Architecture(**_take(Architecture, settings))


def configure(preset: str = "fast", **settings: Any) -> Config:
    """A config from flat settings; those left out or None come from the preset.

    The settings are the fields of `TaskDistribution`, `Architecture` and `Config`.
    """
    require_choice("preset", preset, STARTS)
    settings = {name: value for name, value in settings.items() if value is not None}
    settings.setdefault("start", preset)
    architecture = take_architecture(settings)
    config = Config(architecture, 64, 128, "uniform", *_preset(preset, architecture), 0)
    config = dataclasses.replace(config, **_take(Config, settings))
    require(not settings, f"unknown settings {sorted(settings)}; check their spelling")
    return config


def _plain(value: Any) -> Any:
    if isinstance(value, Likelihood):
        return likelihoods.stored(value)
    if callable(value):
        return naming.name_of(value)
    return list(value) if isinstance(value, tuple) else value


def flatten_architecture(architecture: Architecture) -> dict[str, Any]:
    flat = vars(architecture.tasks) | vars(architecture)
    return {name: _plain(value) for name, value in flat.items() if name != "tasks"}


def flatten(config: Config) -> dict[str, Any]:
    """The settings that `configure` turns back into this config, fit for JSON."""
    run = {
        name: value for name, value in vars(config).items() if name != "architecture"
    }
    return flatten_architecture(config.architecture) | run
