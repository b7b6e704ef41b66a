"""Targets in plain NumPy: quick to start, and built quite unlike the reference."""
