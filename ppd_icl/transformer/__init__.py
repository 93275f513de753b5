"""One layer type, its two evaluators and the bin head."""
