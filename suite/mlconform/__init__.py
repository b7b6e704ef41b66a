"""A pytest conformance suite for ML training infrastructure.

An adapter subclasses its contract's base class, such as `mlconform.contracts.ema.EmaAdapter`.
"""

from mlconform.adapter import Adapter, Device

__all__ = ["Adapter", "Device", "__version__"]

__version__ = "0.1.0"
