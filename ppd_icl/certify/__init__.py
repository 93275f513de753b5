"""Bounds on an answer's distance from the exact GP's. They enter no answer."""
