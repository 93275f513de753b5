"""How good a model is: metrics on fresh tasks, and probes of its layers."""
