"""The model file, and the other sources of a trained model: a workdir, or a name."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import chex
import jax
import numpy as np

from ppd_icl.errors import InputError, require, warn
from ppd_icl.gp import priors
from ppd_icl.kernels import GP
from ppd_icl.models import families
from ppd_icl.models.explicit import Written
from ppd_icl.models.model import Model
from ppd_icl.support import files, naming
from ppd_icl.training import codecs
from ppd_icl.training import config as configs
from ppd_icl.transformer.weights import Transformer

FORMAT, FORMAT_VERSION = "ppd-icl model", 2
SHIPPED = Path(__file__).parents[1] / "data" / "weights"

_UNNAMED = "<no module>:<no name>"


def shipped_models() -> list[str]:
    """The names that `load_model` knows."""
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


@jax.jit
def _weights(model: Model) -> Transformer:
    return model.weights


def written(model: Model) -> Any:
    """The weights as JSON, if they are the whole model and name their functions.

    The format has no per-feature channels. Such weights are built again on loading.
    """
    family = model.architecture.family
    if family.construction and family.is_normal:
        with contextlib.suppress(InputError):
            weights = jax.device_get(_weights(model))
            return None if weights.per_feature else codecs.encode(weights)
    return None


def _optional(settings: dict[str, Any], weights: Any) -> tuple[str, ...]:
    """The settings whose code only built the model, and need not be there to run it."""
    if settings.get("module") or settings["construction"] in families.FAMILIES:
        return ("prior",)
    return ("prior", "construction") if weights else ()


def to_dict(model: Model) -> dict[str, Any]:
    architecture, weights = model.architecture, written(model)
    settings = configs.flatten_architecture(architecture)
    given = vars(architecture.tasks) | vars(architecture)
    for name in ("prior", "construction", "kernel", "likelihood"):
        if not naming.is_name(settings[name]) or naming.has_name(given[name]):
            continue
        if name not in _optional(settings, weights):
            naming.stored_name(given[name], name)
        settings[name] = _UNNAMED
    if architecture.module is not None:
        settings["module"] = codecs.encode(architecture.module)
    variables = {"params": model.params, "constants": model.constants}
    return {"settings": settings, **variables, "weights": weights}


def _is_found(name: Any) -> bool:
    if not naming.is_foreign(name):
        return True
    had_name = "<" not in name and name != "functools:partial"
    return had_name and naming.is_importable(name)


def _gives(settings: dict[str, Any], variables: Any, weights: Transformer) -> bool:
    """Whether today's code still makes these weights from these parameters."""
    try:
        model = Model(configs.take_architecture(dict(settings)), *variables)
        built = jax.device_get(_weights(model))
        chex.assert_trees_all_close(built, weights, rtol=1e-4, atol=1e-7)
    except Exception:  # Changed code can fail in any way.
        return False
    return True


def from_dict(
    stored: dict[str, Any], allow: naming.Allowed = (), source: object = "the model"
) -> Model:
    """The stored weights decide the answers. Code that agrees keeps `params` live."""
    with naming.loading(source, allow, [stored["settings"], stored.get("weights")]):
        return _restored(stored, source)


def _restored(stored: dict[str, Any], source: object) -> Model:
    settings, encoded = dict(stored["settings"]), stored.get("weights")
    variables = jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float32),
        (stored.get("params", {}), stored["constants"]),
        is_leaf=lambda node: not isinstance(node, dict | tuple),
    )
    optional = _optional(settings, encoded)
    weights = codecs.decode(encoded)
    absent = [name for name in optional if not _is_found(settings[name])]

    for name in {"prior", "construction", "kernel", "likelihood"} - set(optional):
        if naming.is_name(settings.get(name)):  # Some are next resolved when used.
            naming.resolve(settings[name], {}, name)

    def without_prior() -> priors.AbsentPrior:
        gp = GP(**variables[1]["gp"])
        gp = dataclasses.replace(gp, kernel=weights.kernel) if weights else gp
        return priors.AbsentPrior(stored["settings"]["prior"], gp)

    if "prior" in absent:
        settings["prior"] = without_prior()
    if weights and (
        "construction" in absent or not _gives(settings, variables, weights)
    ):
        if "construction" not in absent:
            warn(
                f"the code that built {source} has changed, so it runs on its stored "
                "weights; to train it further, restore that code"
            )
        settings["construction"] = Written(settings["construction"], weights)
    return Model(configs.take_architecture(settings), *variables)


def save_model(model: Model, path: files.PathLike) -> None:
    """Writes the model, without its optimiser, as one JSON file.

    Args:
      model: from `train`, `untrained` or `load_model`.
      path: the file to write.
    """
    files.write_json(path, FORMAT, FORMAT_VERSION, to_dict(model))


def load_model(source: files.PathLike, *, allow: naming.Allowed = ()) -> Model:
    """Loads a trained model.

    Args:
      source: a run's workdir, a file of `save_model`, or one of `shipped_models()`.
      allow: the `module:function` names that loading may import and call. A file that
        needs any other is refused.
    """
    path = files.at(source)
    if path.is_dir():
        from ppd_icl.training import checkpoints  # Orbax is slow to import.

        checkpoint = checkpoints.load(path)
        return from_dict(checkpoint.metadata | checkpoint.state, allow, path)
    if not path.exists():
        require(
            str(source) in shipped_models(),
            f"no checkpoint {source}; give a workdir, a model file, or a name from "
            "ppd_icl.shipped_models()",
        )
        path = SHIPPED / f"{source}.json"
    stored = files.read_json(path, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, "save the model again"):
        return from_dict(stored, allow, path)
