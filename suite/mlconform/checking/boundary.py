"""Every call from a check into an adapter passes through here."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from mlconform.checking.forks import ending_forked_children
from mlconform.checking.signals import Exited, PackageAbsent, Quit, Raised, Signal
from mlconform.checking.traces import describe_exception, missing_package
from mlconform.errors import ProtocolError

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")

on_answer: list[Callable[[], None]] = []
"""Told whenever an adapter call ends. The runner restarts its time limit by it."""


def restart_clock() -> None:
    for listener in on_answer:
        listener()


on_spoiled: list[Callable[[], None]] = []
"""Told when the suite has disturbed state of the target's that outlives a check."""


def spoil_process() -> None:
    """Have the next check run in a fresh process."""
    for listener in on_spoiled:
        listener()


def call(
    function: Callable[_Arguments, _Value], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Value:
    """Call the code under test, which answers for any exception."""
    name = f"{getattr(function, '__name__', function)}()"
    try:
        with ending_forked_children():
            return function(*args, **kwargs)
    except (Signal, ProtocolError):
        raise
    except SystemExit as error:
        ending = Quit if error.code else Exited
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
