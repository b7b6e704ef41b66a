"""The script contract. Its target is a command, which needs no adapter."""

from mlconform.contracts.script.protocol import Script

__all__ = ["Script"]
