"""The file of a fitted estimator: JSON, so that it outlives library versions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppd_icl import files, naming
from ppd_icl.gp.fit import BOUNDS
from ppd_icl.training import model_file

FORMAT, FORMAT_VERSION = "ppd-icl regressor", 2

# The arguments that the fitted values depend on.
FITTED_WITH = {"kernel", "lengthscale", "amplitude", "noise", "prior_mean"}
FITTED_WITH |= {"target_transform", "lonlat", "checkpoint", "max_fit_rows"}


class Saved(NamedTuple):
    params: dict[str, Any]
    feature_names: Any
    target_name: str
    x: NDArray
    y: NDArray
    fitted: dict[str, Any]
    fitted_rows: int


def write(path: files.PathLike, saved: Saved) -> None:
    params: dict[str, Any] = {
        k: naming.name_of(v) if callable(v) else v for k, v in saved.params.items()
    }
    if params["checkpoint"] is not None:
        params["checkpoint"] = model_file.to_dict(params["checkpoint"])
    files.write_json(
        path, FORMAT, FORMAT_VERSION, saved._replace(params=params)._asdict()
    )


def read(path: files.PathLike) -> Saved:
    stored = files.read_json(path, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, "fit and save the model again"):
        params = stored["params"]
        if params["checkpoint"] is not None:
            params["checkpoint"] = model_file.from_dict(params["checkpoint"])
        fitted = {k: np.asarray(stored["fitted"][k], float) for k in BOUNDS}
        x, y = (np.asarray(stored[name], float) for name in "xy")
        names = stored["feature_names"], stored["target_name"]
        # Version 1 had no rows but those that it was fitted on.
        first = stored["fitted_rows"] if stored["format_version"] > 1 else len(y)
        return Saved(params, *names, x, y, fitted, int(first))
