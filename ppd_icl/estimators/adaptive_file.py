"""The file of a fitted adaptive estimator."""

import hashlib
import json
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import expect
from ppd_icl.estimators import storage
from ppd_icl.predictor.adaptive.ensemble import Params
from ppd_icl.predictor.adaptive.heads import Summary
from ppd_icl.predictor.adaptive.members import KINDS, Setting, Values
from ppd_icl.predictor.adaptive.merge import Limits
from ppd_icl.support import files
from ppd_icl.tables.schema import Features

FORMAT, FORMAT_VERSION = "ppd-icl adaptive regressor", 2


class Saved(NamedTuple):
    """What a file holds.

    Attributes:
      arguments: of the estimator.
      seed: that the fit drew from its `random_state`.
      fitted: the model's parameters. Version 1 has none that this model can use.
    """

    arguments: dict[str, Any]
    features: Features
    target_name: str
    x: NDArray
    y: NDArray
    seed: int | None
    fitted: Params | None


def _digest(content: dict[str, Any]) -> str:
    text = json.dumps(content, default=lambda a: a.tolist(), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def write(path: files.PathLike, saved: Saved) -> None:
    """Writes the newest version."""
    assert saved.fitted
    leaves = jax.tree.leaves_with_path(saved.fitted)
    content = saved.features.stored() | {
        "params": saved.arguments,
        "target_name": saved.target_name,
        "seed": saved.seed,
        "neighbors": saved.fitted.neighbors,
        "rows": storage.pack(x=saved.x, y=saved.y),
        "fitted": storage.pack(**{_name(keys): leaf for keys, leaf in leaves}),
    }
    # As it will be read back, so that the digest is the same.
    content = json.loads(json.dumps(content, default=lambda a: a.tolist()))
    content["digest"] = _digest(content)
    files.write_json(path, FORMAT, FORMAT_VERSION, content)


def _params(arrays: dict[str, NDArray], neighbors: int | None) -> Params:
    """The parameters whose leaves `write` has stored by name."""
    setting = Setting(KINDS["product"], Values(*[0] * len(Values._fields)), 0, 0)
    names = [name for name in KINDS if f"pool.{name}" in arrays]
    outline = Params(
        members=dict.fromkeys(names, setting),
        pool=dict.fromkeys(names, 0),
        spread=setting if "spread.directions" in arrays else None,
        factor=0,
        excess=0,
        kept=0,
        left_out=Summary(0, 0, 0, 0),
        weights=0,
        limits=Limits(0, 0, 0),
        neighbors=neighbors,
    )
    return jax.tree.map_with_path(lambda keys, _: arrays[_name(keys)][()], outline)


def _check_version_1(stored: dict[str, Any], rows: dict[str, NDArray]) -> None:
    """It has no digest. Values that no fit gives cast doubt on its rows too."""
    expect(all(np.isfinite(a).all() for name, a in rows.items() if name != "x"))
    expect(len(rows["kept"]) == rows["left_out"].shape[2] <= len(rows["y"]))
    expect(len(rows["x"]) == len(rows["y"]) and not np.isinf(rows["x"]).any())
    expect(abs(sum(own["weight"] for own in stored["members"]) - 1) < 1e-9)
    expect("neighbors" in stored and all("kind" in own for own in stored["members"]))
    for own in stored["members"]:
        named = [*own["values"].items(), *own["head"].items()]
        for name, value in [*named, ("factor", own["factor"])]:
            expect(np.isfinite(value).all())
            expect(name in ("bend", "shift") or np.min(value) > 0)


def read(path: files.PathLike) -> Saved:
    """Reads any version."""
    stored = files.read_json(path, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, storage.CURE):
        rows, seed, fitted = storage.unpack(stored["rows"]), None, None
        if stored["format_version"] == 1:
            expect("kinds" in stored and "digest" not in stored)
            _check_version_1(stored, rows)
        else:
            outer = "format", "format_version", "digest"
            content = {k: v for k, v in stored.items() if k not in outer}
            expect(_digest(content) == stored["digest"])
            seed = stored["seed"]
            fitted = _params(storage.unpack(stored["fitted"]), stored["neighbors"])
        features = Features.restored(stored, rows["x"].shape[1])
        names = dict(stored["params"]), features, str(stored["target_name"])
        return Saved(*names, rows["x"], rows["y"], seed, fitted)
