"""Checks of arguments. Like MindSpore's, they raise `TypeError` or `ValueError`.

Messages here and in `dataset` keep the phrases by which MindSpore's users match its errors.
"""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

Names = str | Sequence[str]


def integer(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}. It is not of type [{int}]: give an integer.")
    if int(value) < least:
        raise ValueError(
            f"{name} is {value}. Values of {name} need to be greater than {least - 1}."
        )
    return int(value)


def count_or_endless(name: str, value: object) -> int | None:
    """None for MindSpore's two ways to say "for ever"."""
    if value is None or integer(name, value, least=-1) == -1:
        return None
    return integer(name, value, least=1)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}. Give True or False.")
    return bool(value)


def require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} is {value!r}. Give a function.")


def column_names(name: str, value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} is {value!r}. Give a column's name, or a list of names.")
    if not names or "" in names or len(set(names)) < len(names):
        raise ValueError(f"{name} is {value!r}. Give at least one name, none empty or repeated.")
    return tuple(names)


def optional_column_names(name: str, value: object) -> tuple[str, ...] | None:
    return None if value is None else column_names(name, value)
