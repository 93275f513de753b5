"""The file of a fitted adaptive estimator."""

from typing import Any, NamedTuple

import numpy as np

from ppd_icl.adaptive import kinds, residuals
from ppd_icl.adaptive.design import Design
from ppd_icl.adaptive.labels import Labels
from ppd_icl.distributions import Normal
from ppd_icl.errors import expect
from ppd_icl.estimators import storage
from ppd_icl.estimators.ensemble import Ensemble
from ppd_icl.estimators.member import Member, Reader
from ppd_icl.fit.space import Space
from ppd_icl.support import files
from ppd_icl.tables.missing import Filler
from ppd_icl.tables.schema import Features

FORMAT, FORMAT_VERSION = "ppd-icl adaptive regressor", 1


class Saved(NamedTuple):
    params: dict[str, Any]
    features: Features
    target_name: str
    ensemble: Ensemble


def write(path: files.PathLike, saved: Saved) -> None:
    first, members = saved.ensemble.first, saved.ensemble.members
    content: dict[str, Any] = {"params": saved.params, "target_name": saved.target_name}
    content |= saved.features.stored() | {"neighbors": first.neighbors}
    content["members"] = [
        {
            "kind": member.reader.kind,
            "weight": weight,
            "factor": member.factor,
            "values": member.reader.values,
            "head": member.head,
        }
        for member, weight in zip(members, saved.ensemble.weights, strict=True)
    ]
    content["rows"] = storage.pack(
        x=first.design.x,
        y=first.labels.y,
        kept=members[0].kept,
        left_out=[(m.left_out.mean, m.left_out.variance) for m in members],
        **first.design.filler._asdict(),
    )
    files.write_json(path, FORMAT, FORMAT_VERSION, content)


def _values(stored: dict, space: Space, *draws: int) -> dict[str, np.ndarray]:
    """All that the space names, and no other, each in its shape."""
    shapes = {name: each.unit.shape for name, each in space.free.items()}
    shapes |= dict.fromkeys(space.given, (1,))
    found = {k: np.reshape(stored[k], (*draws, *v)) * 1.0 for k, v in shapes.items()}
    expect(all(np.isfinite(value).all() for value in found.values()))
    return found


def read(path: files.PathLike) -> Saved:
    stored = files.read_json(path, FORMAT, FORMAT_VERSION)
    with files.damage_reported(path, storage.CURE):
        rows, count = storage.unpack(stored["rows"]), stored["neighbors"]
        features = Features.restored(stored, rows["x"].shape[1])
        filler = Filler(*(rows[name] for name in Filler._fields))
        design = Design(rows["x"], list(features.schema.levels), filler)
        labels, members = Labels(rows["y"]), []
        for own, left_out in zip(stored["members"], rows["left_out"], strict=True):
            space = kinds.space_for(kinds.KINDS[own["kind"]], design.columns, (0, 1))
            values = _values(own["values"], space, len(own["values"]["noise"]))
            reader = Reader(own["kind"], values, design, labels, count and int(count))
            head = _values(own["head"], residuals.space_for(design.columns))
            given = rows["kept"], Normal(*left_out), head, float(own["factor"])
            members.append(Member(reader, *given))
        weights = np.array([float(own["weight"]) for own in stored["members"]])
        expect(weights.min() > 0 and abs(weights.sum() - 1) < 1e-9)
        expect("kinds" in stored)
        names = dict(stored["params"]), features, str(stored["target_name"])
        return Saved(*names, Ensemble(members, weights))
