"""Adapters for the reference and for real frameworks. `shipped.toml` gives them their names."""
