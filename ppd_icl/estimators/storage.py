"""The files of fitted estimators: JSON, so that they outlive library versions.

docs/formats.md describes each format. An earlier version is brought up to the newest as
it is read, so an estimator sees only that one.
"""

import base64
import contextlib
import hashlib
import io
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl import constructions, likelihoods
from ppd_icl.errors import expect, require, require_choice, warn
from ppd_icl.kernels import formula
from ppd_icl.kernels.formula import Values
from ppd_icl.support import files, naming
from ppd_icl.tables.schema import Features
from ppd_icl.tables.table import Table, checked_columns
from ppd_icl.training import model_file

# An object of JSON, whose entries may be anything.
Entries = dict[str, Any]

# The plain GP's arguments that its fitted values depend on.
_FITTED_WITH = {"kernel", "lengthscale", "amplitude", "noise", "prior_mean"}
_FITTED_WITH |= {"target_transform", "lonlat", "checkpoint", "max_fit_rows"}
_FITTED_WITH |= {"likelihood", "df", "period", "anisotropy"}


class Format(NamedTuple):
    """One kind of file.

    Attributes:
      name, version: its `format`, and the newest `format_version`.
      migrate: brings a file's entries up to date, and returns any warning for its user.
      fixed: the arguments that `load` cannot change.
      has_digest: it ends with a digest of all its entries.
    """

    name: str
    version: int
    migrate: Callable[[Entries], str | None]
    fixed: Collection[str] = _FITTED_WITH
    has_digest: bool = False


def pack(**arrays: NDArray) -> str:
    """Arrays by name as text: NumPy's compressed archive, in base64."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def unpack(text: str) -> dict[str, NDArray]:
    """The arrays that `pack` made this text of."""
    return dict(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))


def restored_values(stored: Entries) -> Values:
    """Stored hyperparameters as arrays. The model checks which there must be."""
    values = {k: np.asarray(v, float) for k, v in stored.items() if v is not None}
    expect(all(np.isfinite(value).all() for value in values.values()))
    return values


def _migrate_regressor(stored: Entries) -> None:
    version, arguments = stored["format_version"], stored["params"]
    if version < 2:  # It had no rows but those that it was fitted on.
        stored["fitted_rows"] = len(stored["y"])
    if version < 3:
        stored |= {"rows": pack(x=stored["x"], y=stored["y"]), "column_names": {}}
        defaults = {"likelihood": "normal", "anisotropy": "axes"}
        arguments |= dict.fromkeys(("df", "neighbors", "period")) | defaults | arguments
    expect(version < 3 or "kinds" in stored)
    expect(stored["target_name"] is not None and "column_names" in stored)
    arguments.setdefault("warm_start", False)


def _migrate_classifier(stored: Entries) -> None:
    expect("kinds" in stored)
    stored["params"].setdefault("warm_start", False)


def _verify(stored: Entries) -> None:
    expect(stored["digest"] == _digest(stored))


def _migrate_adaptive(stored: Entries) -> str | None:
    """Verifies the digest. Version 1 has none, and is checked value by value."""
    if stored["format_version"] > 1:
        _verify(stored)
        if stored["format_version"] < 3:
            stored["seasons"] = []
        return None
    rows, members = unpack(stored["rows"]), stored["members"]
    expect(
        {"kinds", "neighbors", "target_name"} <= stored.keys()
        and "digest" not in stored
    )
    expect(all(np.isfinite(a).all() for name, a in rows.items() if name != "x"))
    expect(len(rows["kept"]) == rows["left_out"].shape[2] <= len(rows["y"]))
    expect(abs(sum(own["weight"] for own in members) - 1) < 1e-9)
    for own in members:
        expect("kind" in own)
        named = [*own["values"].items(), *own["head"].items()]
        for name, value in [*named, ("factor", own["factor"])]:
            expect(np.isfinite(value).all())
            expect(name in ("bend", "shift") or np.min(value) > 0)
    stored |= {"rows": pack(x=rows["x"], y=rows["y"]), "fitted": None}
    return (
        f"holds an earlier model, so its {len(rows['y']):,} rows were fitted "
        "again, and the answers differ; save it again to keep this fit"
    )


REGRESSOR = Format("ppd-icl regressor", 4, _migrate_regressor)
CLASSIFIER = Format("ppd-icl classifier", 2, _migrate_classifier)
_SEEDED = "neighbors", "random_state"
ADAPTIVE = Format("ppd-icl adaptive regressor", 3, _migrate_adaptive, _SEEDED, True)
ADAPTIVE_CLASSIFIER = Format("ppd-icl adaptive classifier", 1, _verify, _SEEDED, True)

# Classes that JSON has no form for, by pandas' name for them.
_TIMES: dict[str, Callable[[list[str]], NDArray]] = {
    "datetime64": lambda text: np.array(text, "datetime64"),
    "timedelta64": lambda text: pd.to_timedelta(text).to_numpy(),
}


def _stored_classes(classes: NDArray) -> object:
    if (kind := pd.api.types.infer_dtype(classes)) not in _TIMES:
        return classes
    each = pd.to_timedelta(classes) if classes.dtype.kind == "m" else classes
    return {kind: list(map(str, each))}


def _restored_classes(stored: list[object] | dict[str, list[str]]) -> NDArray:
    if isinstance(stored, list):
        return np.array(stored)
    [(kind, text)] = stored.items()
    return _TIMES[kind](text)


def _digest(entries: Entries) -> str:
    outer = "format", "format_version", "digest"
    inner = {name: value for name, value in entries.items() if name not in outer}
    # Through JSON first, so that it is the same when it is read back.
    inner = json.loads(json.dumps(inner, default=lambda a: a.tolist()))
    return hashlib.sha256(json.dumps(inner, sort_keys=True).encode()).hexdigest()


def _plain(name: str, value: object) -> object:
    """An estimator's argument, fit for JSON."""
    if isinstance(value, likelihoods.Likelihood):
        return likelihoods.stored(value)
    if name == "checkpoint" and value is not None:
        return model_file.to_dict(value)  # type: ignore[arg-type]
    if isinstance(value, np.random.RandomState):  # The seed that it gave is stored.
        return None
    return naming.stored_name(value, name) if callable(value) else value


def write(
    path: files.PathLike, kind: Format, arguments: Entries, table: Table, own: Entries
) -> None:
    """Writes an estimator's file: its arguments, its table, and its `own` entries."""
    # A column of features is compressed better than a row.
    rows = {"x": np.asfortranarray(table.x), "y": table.y, **table.columns}
    if table.rows.dtype.kind == "i" and (table.rows != range(len(table.x))).any():
        rows["numbers"] = table.rows
    entries: Entries = {
        "params": {name: _plain(name, v) for name, v in arguments.items()}
    }
    if table.classes is not None:
        entries["classes"] = _stored_classes(table.classes)
    entries |= table.features.stored() | own | {"rows": pack(**rows)}
    entries |= {"digest": _digest(entries)} if kind.has_digest else {}
    files.write_json(path, kind.name, kind.version, entries)


def _admitted(
    arguments: Entries, allow: naming.Allowed, path: files.PathLike
) -> Entries:
    """Stored arguments, once all the functions that they name have been let in."""
    with naming.loading(path, allow, arguments):
        if (model := arguments.get("checkpoint")) is not None:
            arguments["checkpoint"] = model_file.from_dict(model, allow, path)
        likelihoods.get(arguments.get("likelihood", "normal"))
        formula.parse(arguments.get("kernel", "rbf"))
        if naming.is_name(construction := arguments.get("construction", "auto")):
            constructions.get(construction)
    return arguments


def _table(stored: Entries) -> Table:
    columns = unpack(stored["rows"])
    x, y = (np.ascontiguousarray(columns.pop(name), float) for name in "xy")
    rows = columns.pop("numbers", np.arange(len(x)))
    expect(x.ndim == 2 and len(x) == len(rows))
    expect(not np.isinf(x).any() and np.isfinite(y).all())
    features = Features.restored(stored, x.shape[1])
    names = stored.get("target_name", "y"), dict(stored.get("column_names", {}))
    classes = _restored_classes(stored["classes"]) if "classes" in stored else None
    return Table(
        x, y, rows, features, checked_columns(rows, **columns), *names, classes
    )


@contextlib.contextmanager
def opened(
    path: files.PathLike,
    kind: Format,
    names: Collection[str],
    allow: naming.Allowed,
    changes: Entries,
) -> Iterator[tuple[Entries, Table, Entries]]:
    """Yields a file's arguments, its table, and all its entries.

    Inside, a failure to make sense of them is reported as damage to the file.

    Args:
      names: of the estimator's arguments.
      allow: the outside code that the arguments may name.
      changes: arguments to replace.
    """
    for name in changes:
        require_choice("argument", name, names)
    fixed = sorted(changes.keys() & set(kind.fixed))
    require(
        not fixed,
        f"a saved model has its own {', '.join(fixed)}; leave that out or fit again",
    )
    stored = files.read_json(path, kind.name, kind.version)
    with files.damage_reported(path, "fit and save the model again"):
        warning = kind.migrate(stored)
        kept = {name: v for name, v in stored["params"].items() if name not in changes}
        arguments = _admitted(kept, allow, path) | changes
        expect(stored["params"].keys() == set(names))
        yield arguments, _table(stored), stored
    if warning:
        warn(f"{path} {warning}")
