"""The file of a fitted estimator: JSON, so that it outlives library versions."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppd_icl import files, likelihoods, naming
from ppd_icl.errors import require
from ppd_icl.regression.features import Features
from ppd_icl.regression.observed import Observed
from ppd_icl.training import model_file

FORMAT, FORMAT_VERSION = "ppd-icl regressor", 3

# The arguments that the fitted values depend on.
_FITTED_WITH = {"kernel", "lengthscale", "amplitude", "noise", "prior_mean"}
_FITTED_WITH |= {"target_transform", "lonlat", "checkpoint", "max_fit_rows"}
_FITTED_WITH |= {"likelihood", "df", "period", "anisotropy"}


class Saved(NamedTuple):
    params: dict[str, Any]
    features: Features
    target_name: str
    column_names: dict[str, str]
    data: Observed
    fitted: dict[str, Any]
    fitted_rows: int


def check_changes(changes: dict[str, Any]) -> None:
    fixed = sorted(set(changes) & _FITTED_WITH)
    require(
        not fixed,
        f"a saved model has its own {', '.join(fixed)}; leave that out or fit again",
    )


def pack(**arrays: Any) -> str:
    """NumPy's compressed archive, as text."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def unpack(text: str) -> dict[str, NDArray]:
    return dict(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))


def plain(params: dict[str, Any]) -> dict[str, Any]:
    """Arguments, fit for JSON."""

    def one(name: str, value: Any) -> Any:
        if isinstance(value, likelihoods.Likelihood):
            return likelihoods.stored(value)
        if name == "checkpoint" and value is not None:
            return model_file.to_dict(value)
        return naming.stored_name(value, name) if callable(value) else value

    return {name: one(name, value) for name, value in params.items()}


def write(path: files.PathLike, saved: Saved) -> None:
    content = saved._replace(params=plain(saved.params))._asdict()
    content |= content.pop("features").stored()
    x, y, columns, names = content.pop("data")
    numbers = {"numbers": names} if names.dtype.kind == "i" else {}
    content["rows"] = pack(x=np.asfortranarray(x), y=y, **columns, **numbers)
    files.write_json(path, FORMAT, FORMAT_VERSION, content)


def admitted(
    params: dict[str, Any], allow: naming.Allowed, path: files.PathLike
) -> dict[str, Any]:
    """Stored arguments, once the functions that they name may be loaded."""
    model = params.get("checkpoint")
    naming.admit(naming.names_in(params | {"checkpoint": None}), allow, path)
    if model is None:
        return params
    return params | {"checkpoint": model_file.from_dict(model, allow, path)}


def read(path: files.PathLike, allow: naming.Allowed = None) -> Saved:
    stored = files.read_json(path, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, "fit and save the model again"):
        params = admitted(stored["params"], allow, path)
        version = stored["format_version"]
        fitted = {k: np.asarray(v, float) for k, v in stored["fitted"].items()}
        assert {"lengthscale", "amplitude"} <= fitted.keys() or version > 2
        rows = unpack(stored["rows"]) if version > 2 else {k: stored[k] for k in "xy"}
        x, y = (np.ascontiguousarray(rows.pop(name), float) for name in "xy")
        numbers = rows.pop("numbers", np.arange(len(y)))
        names = Features.restored(stored, x.shape[1]), stored["target_name"]
        # Version 1 had no rows but those that it was fitted on.
        first = stored["fitted_rows"] if version > 1 else len(y)
        data = Observed(x, y, rows, numbers)
        return Saved(
            params, *names, stored.get("column_names", {}), data, fitted, int(first)
        )
