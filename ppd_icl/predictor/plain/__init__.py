"""The plain model: one Gaussian process of the user's choice, with a certificate."""
