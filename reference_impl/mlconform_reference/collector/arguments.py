"""Checks of arguments."""

import math
from numbers import Integral, Real


def count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}. Give a whole number of 1 or more.")
    return int(value)


def share(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} is {value!r}. Give a number from 0 to 1.")
    return float(value)


def seconds(name: str, value: object) -> float:
    """None stands for no limit."""
    if value is None:
        return math.inf
    if not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"{name} is {value!r}. Give a number of seconds above 0.")
    return float(value)


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r:.80}. Give an instance of {kind.__name__}.")
