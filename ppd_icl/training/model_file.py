"""The model file, and the other sources of a trained model: a workdir, or a name."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppd_icl import files
from ppd_icl.errors import require
from ppd_icl.models.model import Model
from ppd_icl.training import config as configs

FORMAT, FORMAT_VERSION = "ppd-icl model", 2
SHIPPED = Path(__file__).parents[1] / "data" / "weights"


def shipped_models() -> list[str]:
    """The names that `load_model` knows."""
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


def to_dict(model: Model) -> dict[str, Any]:
    settings = configs.flatten_architecture(model.architecture)
    return {"settings": settings, "params": model.params, "constants": model.constants}


def from_dict(stored: dict[str, Any]) -> Model:
    variables = jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float32),
        (stored.get("params", {}), stored["constants"]),
        is_leaf=lambda node: not isinstance(node, dict | tuple),
    )
    return Model(configs.take_architecture(dict(stored["settings"])), *variables)


def save_model(model: Model, path: files.PathLike) -> None:
    """Writes the model, without its optimiser, as one JSON file."""
    files.write_json(path, FORMAT, FORMAT_VERSION, to_dict(model))


def load_model(source: files.PathLike) -> Model:
    """From a training run's workdir, a file of `save_model`, or a shipped name."""
    path = Path(source)
    if path.is_dir():
        from ppd_icl.training import checkpoints  # Orbax is slow to import.

        checkpoint = checkpoints.load(path)
        return from_dict({"settings": checkpoint.settings} | checkpoint.state)
    if not path.exists():
        require(
            str(source) in shipped_models(),
            f"no checkpoint {source}; give a workdir, a model file, or a name from "
            "ppd_icl.shipped_models()",
        )
        path = SHIPPED / f"{source}.json"
    stored = files.read_json(path, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, "save the model again"):
        return from_dict(stored)
