"""Transformers that compute posterior predictive distributions in context."""

__version__ = "0.1.0"
