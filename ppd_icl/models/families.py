"""The table of model families."""

from ppd_icl import constructions
from ppd_icl.constructions.record import Build
from ppd_icl.models.explicit import Approximating, Explicit, Frozen, Mixing, Written
from ppd_icl.models.family import Family
from ppd_icl.models.pfn import Standard

FAMILIES: dict[str, Family] = {"pfn": Standard()}


def get(name: str | Build) -> Family:
    """The family of that name, or the one that runs that construction."""
    if isinstance(name, str) and name in FAMILIES:
        return FAMILIES[name]
    if isinstance(name, Written):
        return Frozen(name)
    construction = constructions.get(name, *FAMILIES)
    if construction.approximates:
        return Approximating(construction)
    return (Mixing if construction.mixes else Explicit)(construction)
