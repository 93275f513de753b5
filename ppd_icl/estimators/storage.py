"""The file of a fitted estimator: JSON, so that it outlives library versions."""

import base64
import dataclasses
import io
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppd_icl import likelihoods
from ppd_icl.errors import expect, require, require_choice
from ppd_icl.estimators.observed import Observed, checked_columns
from ppd_icl.estimators.options import Arguments
from ppd_icl.support import files, naming
from ppd_icl.tables.schema import Features
from ppd_icl.training import model_file

FORMAT, FORMAT_VERSION = "ppd-icl regressor", 4

CURE = "fit and save the model again"

# The version that first stored each argument, where that was not the first.
_SINCE: dict[str, float] = {"warm_start": np.inf}  # No answer depends on it.
_SINCE |= dict.fromkeys(("likelihood", "df", "neighbors", "period", "anisotropy"), 3)

# The arguments that the fitted values depend on.
_FITTED_WITH = {"kernel", "lengthscale", "amplitude", "noise", "prior_mean"}
_FITTED_WITH |= {"target_transform", "lonlat", "checkpoint", "max_fit_rows"}
_FITTED_WITH |= {"likelihood", "df", "period", "anisotropy"}


class Saved(NamedTuple):
    params: dict[str, Any]
    features: Features
    target_name: str | list[str]
    column_names: dict[str, str]
    data: Observed
    fitted: dict[str, Any]
    fitted_rows: int


def check_changes(changes: dict[str, Any], known: Collection[str]) -> None:
    for name in changes:
        require_choice("argument", name, known)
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
    params: dict[str, Any], allow: naming.Allowed, path: files.PathLike, changes: dict
) -> dict[str, Any]:
    """Stored arguments, once the functions that they name have been let in."""
    params = {name: value for name, value in params.items() if name not in changes}
    with naming.loading(path, allow, params):
        if (model := params.get("checkpoint")) is not None:
            params["checkpoint"] = model_file.from_dict(model, allow, path)
        Arguments(**params)._functions()
    return params


def restored_values(stored: dict[str, Any]) -> dict[str, NDArray]:
    """`hyperparameters.check` knows which there must be."""
    fitted = {k: np.asarray(v, float) for k, v in stored.items() if v is not None}
    expect(all(np.isfinite(value).all() for value in fitted.values()))
    return fitted


def restored_rows(x: Any, y: Any, numbers: Any = None, **columns: Any) -> Observed:
    x, y = (np.ascontiguousarray(a, float) for a in (x, y))
    numbers = np.arange(len(y)) if numbers is None else numbers
    expect(x.ndim == 2 and len(x) == len(y) == len(numbers))
    expect(np.isfinite(x).all() and np.isfinite(y).all())
    return Observed(x, y, checked_columns(numbers, **columns), numbers)


def read(path: files.PathLike, allow: naming.Allowed, changes: dict) -> Saved:
    """Without the arguments that `changes` replaces."""
    stored = files.read_json(path, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, CURE):
        version, params = stored["format_version"], stored["params"]
        names = (field.name for field in dataclasses.fields(Arguments))
        expect(all(k in params for k in names if _SINCE.get(k, 1) <= version))
        expect(version < 3 or {"kinds", "column_names"} <= stored.keys())
        rows = unpack(stored["rows"]) if version > 2 else {k: stored[k] for k in "xy"}
        data, target = restored_rows(**rows), stored["target_name"]
        # Version 1 had no rows but those that it was fitted on.
        first = stored["fitted_rows"] if version > 1 else len(data.y)
        expect(isinstance(first, int) and 0 < first <= len(data.y))
        expect(np.shape(target) == data.y.shape[1:] and target is not None)
        return Saved(
            admitted(params, allow, path, changes),
            Features.restored(stored, data.x.shape[1]),
            target,
            dict(stored.get("column_names", {})),
            data,
            restored_values(stored["fitted"]),
            first,
        )
