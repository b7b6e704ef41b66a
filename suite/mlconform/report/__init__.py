"""The result of a run, and the views of it."""
