"""Give the workers what the program has set in its own modules, which their imports would miss."""
