"""Models: an architecture, its variables, and the function from both to a PPD."""
