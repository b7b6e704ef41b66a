"""Typed settings from files and overrides, for the commands that have a config."""
