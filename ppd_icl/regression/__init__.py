"""From a table in its own units to a checked predictive distribution."""
