"""One sharded loop for theory-set and learned weights."""
