"""A model of a table."""
