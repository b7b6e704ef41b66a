"""Keras's average on the TensorFlow back end."""

from . import backend  # noqa: F401  # isort: skip

from mlconform.targets._shared.keras_ema import KerasEmaAdapter


class KerasEma(KerasEmaAdapter):
    packages = ("keras", "tensorflow")
