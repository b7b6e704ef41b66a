"""Every call from a check into an adapter passes through here."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from mlconform.checking.exceptions import (
    CheckEnded,
    ExitedCleanly,
    ExitedWithError,
    PackageAbsent,
    Raised,
)
from mlconform.checking.forked_children import ending_forked_children
from mlconform.checking.tracebacks import describe_exception, missing_package
from mlconform.core.errors import ProtocolError
from mlconform.core.waiting import in_thread

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")

IMPORT_SECONDS = 300.0
"""Added to the time limit while a framework is imported, which a cold disk makes slow."""

on_answer: list[Callable[[], None]] = []
"""Told whenever an adapter call ends. The runner restarts its time limit by it."""


def restart_clock() -> None:
    for listener in on_answer:
        listener()


@contextmanager
def while_importing() -> Iterator[None]:
    """Stop the clock while other processes import the framework, for at most `IMPORT_SECONDS`."""
    done, until = threading.Event(), time.monotonic() + IMPORT_SECONDS

    def keep_the_clock() -> None:
        while not done.wait(0.5) and time.monotonic() < until:
            restart_clock()

    keeper = in_thread(keep_the_clock)
    try:
        yield
    finally:
        done.set()
        keeper.result()


on_activity: list[Callable[[str], None]] = []
"""Told what a check is doing, which the runner cannot say once it has hung or crashed."""


def note_activity(text: str) -> None:
    for listener in on_activity:
        listener(text)


on_progress: list[Callable[[str, str], None]] = []


def note_progress(stage: str, detail: str) -> None:
    """For work of many seconds. A terminal shows both, and a log each new stage."""
    for listener in on_progress:
        listener(stage, detail)


on_retire: list[Callable[[], None]] = []
"""Told when the suite has disturbed state of the target's that outlives a check."""


def retire_process() -> None:
    """Have the next check run in a fresh process."""
    for listener in on_retire:
        listener()


def call(
    function: Callable[_Arguments, _Value], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Value:
    """Call the code under test, which answers for any exception."""
    named = function.func if isinstance(function, functools.partial) else function
    name = f"{getattr(named, '__name__', named)}()"
    try:
        with ending_forked_children():
            return function(*args, **kwargs)
    except (CheckEnded, ProtocolError):
        raise
    except SystemExit as error:
        ending = ExitedWithError if error.code else ExitedCleanly
        raise ending(f"{name} called exit():\n{describe_exception(error)}") from error
    except Exception as error:
        if package := missing_package(error):
            raise PackageAbsent(f"{name} needs the module {package!r}. Install it.") from error
        raise Raised(f"{name} raised:\n{describe_exception(error)}") from error
    finally:
        restart_clock()


def arrange(
    function: Callable[_Arguments, _Value], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Value:
    """Call an adapter's set-up code. Its exception is neither a failure nor a refusal."""
    try:
        return call(function, *args, **kwargs)
    except Raised as error:
        raise ProtocolError(str(error)) from error


def refuses(action: Callable[[], object]) -> bool:
    """Whether the code under test raises during `action`. Run a valid control first."""
    try:
        action()
    except Raised:
        return True
    return False
