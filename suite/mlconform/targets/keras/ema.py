"""Keras's average on the TensorFlow back end."""

from mlconform.targets._shared.keras_ema import KerasEmaAdapter


class KerasEma(KerasEmaAdapter):
    packages = ("keras", "tensorflow")
