"""Posteriors that bound their own errors, and posteriors made of other posteriors.

Each file has a `condition`. With its first arguments bound, it is a pure function from
rows to a `Solver`. Neighbours, kriging and mixtures take any such function first.
"""
