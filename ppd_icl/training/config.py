"""The settings of a training run, and the two presets."""

import dataclasses
import math
from typing import Any

from ppd_icl import naming
from ppd_icl.constructions import CALIBRATED
from ppd_icl.errors import require, require_choice
from ppd_icl.gp.priors import TaskDistribution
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
        require(
            self.loss != "kl"
            or self.architecture.construction not in ("pfn", "mixture"),
            "the closed-form KL needs a normal prediction; use loss=exact_bins",
        )
        require(
            self.loss != "pinsker"
            or (
                self.architecture.construction in CALIBRATED
                and self.architecture.head != "mlp"
                and self.architecture.tasks.has_one_gp()
            ),
            "the pinsker loss needs a calibrated model: momentum, with no MLP head, "
            "on a prior with fixed hyperparameters; use loss=kl",
        )


def _preset(preset: str, architecture: Architecture) -> dict[str, Any]:
    kind, name = architecture.parameterization, architecture.construction
    if preset == "paper":
        rate, steps = _PAPER[architecture.tasks.prior == "blr", kind == "theory"]
        return {
            "loss": "sampled_bin",
            "steps": steps,
            "batch": 128,
            "queries": 1,
            "learning_rate": rate,
        }
    # Shallow models start farther from their best and have cheaper steps.
    steps = min(max(8000 // architecture.depth, 250), 2000)
    rate = 0.05 if architecture.depth <= 8 else 0.03
    if name == "pfn" or kind == "dense":
        steps, rate = 20_000, 1e-3 if name == "pfn" else 5e-3
    elif kind == "theory" or not architecture.normalize:
        rate /= 2
    loss = "exact_bins" if name in ("pfn", "mixture") else "kl"
    return {
        "loss": loss,
        "steps": steps,
        "batch": 4,
        "queries": 30,
        "learning_rate": rate,
    }


def _take(cls: type, settings: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    return {name: settings.pop(name) for name in names if name in settings}


def configure(preset: str = "fast", **settings: Any) -> Config:
    """A config from flat settings; those left out or None come from the preset.

    The settings are the fields of `TaskDistribution`, `Architecture` and `Config`.
    """
    require_choice("preset", preset, STARTS)
    settings = {name: value for name, value in settings.items() if value is not None}
    if "lengthscale" in settings:
        lengthscale = settings["lengthscale"]
        values = [lengthscale] if isinstance(lengthscale, int | float) else lengthscale
        settings["lengthscale"] = tuple(map(float, values))
    tasks = TaskDistribution(**_take(TaskDistribution, settings))
    given: dict[str, Any] = {"tasks": tasks, "start": preset} | _take(
        Architecture, settings
    )
    architecture = Architecture(**given)
    run: dict[str, Any] = {
        "n_min": 64,
        "n_max": 128,
        "n_law": "uniform",
        "seed": 0,
    } | _preset(preset, architecture)
    run |= _take(Config, settings)
    require(not settings, f"unknown settings {sorted(settings)}; check their spelling")
    return Config(architecture, **run)


def _plain(value: Any) -> Any:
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
