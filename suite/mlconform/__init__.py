"""A pytest conformance suite for ML training infrastructure.

An adapter subclasses its contract's base class, such as `mlconform.contracts.ema.EmaAdapter`.
"""

import importlib
from typing import TYPE_CHECKING

from mlconform.core.adapter import Adapter, Device

if TYPE_CHECKING:
    from mlconform.execution.adapter_ranks import on_ranks
    from mlconform.plugin.parametrizing import parametrize_with_checks

__all__ = ["Adapter", "Device", "__version__", "on_ranks", "parametrize_with_checks"]

__version__ = "0.1.0"

_LATE = {"on_ranks": "execution.adapter_ranks", "parametrize_with_checks": "plugin.parametrizing"}


def __getattr__(name: str) -> object:
    """Each worker of a target imports this package, and must not pay for pytest."""
    if name in _LATE:
        return getattr(importlib.import_module(f"mlconform.{_LATE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
