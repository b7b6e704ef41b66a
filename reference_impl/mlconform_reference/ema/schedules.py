"""Decays that start low, so that the average soon forgets the initial weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

Decay = float | Callable[[int], float]
"""A constant, or a function of the update's number, counted from 1."""


def checked_decay(decay: object, name: str = "decay") -> float:
    if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= float(decay) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {decay!r}")
    return float(decay)


def checked_count(count: object, name: str, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or count < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}")
    return count


@dataclass(frozen=True)
class ExponentialRamp:
    """`decay * (1 - exp(-update / tau))`, as in EasyCV."""

    decay: float = 0.9999
    tau: float = 2000.0

    def __post_init__(self) -> None:
        checked_decay(self.decay)
        if not 0 < self.tau < math.inf:
            raise ValueError(f"tau must be a finite number above 0, not {self.tau!r}")

    def __call__(self, update: int) -> float:
        return self.decay * -math.expm1(-update / self.tau)


@dataclass(frozen=True)
class InverseRamp:
    """`min(decay, update / (offset + update))`, as in TensorFlow and diffusers."""

    decay: float = 0.9999
    offset: float = 9.0

    def __post_init__(self) -> None:
        checked_decay(self.decay)
        if not 0 <= self.offset < math.inf:
            raise ValueError(f"offset must be a finite number of at least 0, not {self.offset!r}")

    def __call__(self, update: int) -> float:
        return min(self.decay, update / (self.offset + update))
