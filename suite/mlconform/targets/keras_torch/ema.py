"""Keras's average on the torch back end, which has optimisers and a loop of its own."""

from . import backend  # noqa: F401  # isort: skip

from mlconform.targets._shared.keras_ema import KerasEmaAdapter


class KerasTorchEma(KerasEmaAdapter):
    packages = ("keras", "torch")
