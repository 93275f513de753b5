"""The closed-form Gaussian process: posterior, priors, hyperparameter fit."""
