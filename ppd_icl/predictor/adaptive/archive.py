"""A fit's parameters, from the named arrays that a file stores."""

import types
import typing
from typing import Any, TypeVar

from numpy.typing import NDArray

from ppd_icl.errors import expect
from ppd_icl.predictor.adaptive.settings import NAMES

_Params = TypeVar("_Params")


def restored(kind: type[_Params], arrays: dict[str, NDArray]) -> _Params:
    """An instance of `kind`, from its arrays as `support.arrays.named` lists them.

    The classes' annotations say how the arrays nest. A dictionary is by member.
    """

    def has(path: str) -> bool:
        return any(f"{name}.".startswith(path) for name in arrays)

    def built(own: Any, path: str) -> Any:
        if path[:-1] in arrays:
            return arrays[path[:-1]][()]
        if isinstance(own, types.UnionType):  # It is optional.
            return built(own.__args__[0], path) if has(path) else None
        expect(has(path))
        if typing.get_origin(own) is dict:
            present = (name for name in NAMES if has(f"{path}{name}."))
            return {k: built(own.__args__[1], f"{path}{k}.") for k in present}
        fields = typing.get_type_hints(own).items()
        return own(**{name: built(each, f"{path}{name}.") for name, each in fields})

    return built(kind, "")
