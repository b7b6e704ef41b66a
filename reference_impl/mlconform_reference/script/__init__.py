"""A training script to copy. `mlconform audit` finds nothing wrong with it."""
