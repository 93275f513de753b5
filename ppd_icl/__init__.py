"""Transformers that compute posterior predictive distributions in context.

`__init__.pyi` lists the public names, and docs/api.md introduces them. Each is
imported on first use, so that a command loads only the libraries that it needs.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
