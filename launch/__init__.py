"""The commands: flags in, one library call, results out."""
