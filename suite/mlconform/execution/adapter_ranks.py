"""Ranks for an adapter that starts them itself, as a trainer's does for its replicas."""

from collections.abc import Callable
from typing import TypeVar

from mlconform.checking.adapter_calls import call
from mlconform.execution.subprocesses import Launcher

_Value = TypeVar("_Value")


def on_ranks(count: int, function: Callable[[], _Value]) -> list[_Value]:
    """What `function()` returns in each of `count` processes that have torchrun's environment.

    The function and its results are pickled. If a rank fails or hangs, the others are ended, and
    the check reports all of them.
    """
    launcher = Launcher.current or Launcher(source=None)
    return launcher.run_ranks(count, _call, function).values()


def _call(adapter: object, rank: int, note: object, function: Callable[[], _Value]) -> _Value:
    return call(function)
