"""Transformers that compute posterior predictive distributions in context.

The names below are the public interface; docs/api.md describes them. Each is
imported on first use, so that a command loads only the libraries that it needs.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "bins": ("Binned",),
    "constructions": ("conjugate_gradient", "jacobi", "momentum", "richardson"),
    "constructions.readout": ("calibrated",),
    "distributions": ("Mixture", "Normal"),
    "errors": ("DivergenceError", "InputError", "PPDWarning"),
    "evaluation": ("evaluate",),
    "gp.priors": ("TaskDistribution",),
    "kernels": ("GP",),
    "models.model": ("Model",),
    "probes": ("probe",),
    "regression.estimator": ("PPDRegressor",),
    "regression.predictive": ("Predictive",),
    "regression.validation": ("cross_validate",),
    "tables.training": ("read_training",),
    "tasks": ("Context",),
    "training.config": ("configure",),
    "training.loop": ("train", "untrained"),
    "training.storage": ("load_model", "save_model", "shipped_models"),
    "transformer.head": ("bin_head", "moments"),
    "transformer.shared": ("forward", "trace"),
    "transformer.weights": ("Head", "Layer", "Transformer", "repeat"),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
