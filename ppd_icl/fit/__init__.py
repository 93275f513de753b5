"""Hyperparameters from the rows, by marginal likelihood. It answers no query."""
