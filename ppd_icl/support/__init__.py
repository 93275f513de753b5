"""Plumbing that knows nothing of Gaussian processes."""
