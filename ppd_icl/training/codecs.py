"""A transformer's weights and a Flax module's fields, to JSON and back."""

import dataclasses
from typing import Any

import flax.linen as nn
import numpy as np

from ppd_icl.errors import InputError, require
from ppd_icl.support import naming
from ppd_icl.transformer.finish import Finish
from ppd_icl.transformer.weights import Block, FeedForward, Head, Layer, Transformer

_PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (Transformer, Block, Layer, Head, FeedForward, Finish)
}


def _fields(value: Any) -> dict[str, Any]:
    """Without those at their default."""
    return {
        f.name: getattr(value, f.name)
        for f in dataclasses.fields(value)
        if f.init and f.name != "parent" and getattr(value, f.name) is not f.default
    }


def encode(value: Any) -> Any:
    """Numbers stay numbers. All else is tagged, and functions go by name."""
    if isinstance(value, nn.Module):
        name = naming.stored_name(type(value), "module's class")
        return {"module": name, "fields": encode(_fields(value))["dict"]}
    if type(value) in _PARTS.values():
        return {"part": type(value).__name__, "fields": encode(_fields(value))["dict"]}
    if isinstance(value, dict):
        return {"dict": {name: encode(each) for name, each in value.items()}}
    if type(value) in (tuple, list):
        return {type(value).__name__: list(map(encode, value))}
    if callable(value):
        return {"function": naming.stored_name(value, "model's function")}
    if naming.is_name(value):
        return {"text": value}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if not hasattr(value, "__array__"):
        raise InputError(
            f"the model holds a {type(value).__name__}, which cannot be saved; use "
            "numbers, text, tuples, named functions and modules"
        )
    return {"array": np.asarray(value).tolist()}


def decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if "fields" in stored:
        fields = decode({"dict": stored["fields"]})
        if "part" in stored:
            return _PARTS[stored["part"]](**fields)
        return module_class(stored["module"])(**fields)
    [(tag, content)] = stored.items()
    return {
        "dict": lambda: {name: decode(each) for name, each in content.items()},
        "tuple": lambda: tuple(map(decode, content)),
        "list": lambda: list(map(decode, content)),
        "function": lambda: naming.resolve(content, {}, "function"),
        "text": lambda: content,
        "array": lambda: np.asarray(content, np.float32),
    }[tag]()


def module_class(name: str) -> Any:
    found = naming.resolve(name, {}, "module")
    require(
        isinstance(found, type) and issubclass(found, nn.Module),
        f"{name} is no Flax module; name a subclass of `flax.linen.Module`",
    )
    return found
