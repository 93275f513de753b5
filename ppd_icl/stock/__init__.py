"""Our weights in an unchanged Llama. docs/stock.md is the guide."""

from ppd_icl.stock.compiled import Compiled, load
from ppd_icl.stock.compiler import compile
from ppd_icl.stock.llama import Llama

__all__ = ["Compiled", "Llama", "compile", "load"]
