"""End a call without moving it to another thread, since a framework may rely on the main one.

A wait in native code is not interrupted, and runs into the time limit.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from mlconform.checking.adapter_calls import retire_process
from mlconform.checking.exceptions import Violation
from mlconform.checking.tracebacks import describe_frames
from mlconform.core.waiting import watching

# Not SIGINT, which may be ignored here or have a handler of the framework's.
_SIGNAL = signal.SIGRTMIN


class Interrupted(KeyboardInterrupt):
    """Unlike a user's Ctrl-C, it does not end the run."""


class Stalled(Violation):
    """The suite has ended a call that did not return."""


class _GivenUp(BaseException):
    """Of no kind that a framework handles."""


def can_interrupt() -> bool:
    return threading.current_thread() is threading.main_thread()


def interrupting(is_due: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Raise `Interrupted` in the block once, wherever it then is, as Ctrl-C would."""
    return _raising(lambda frame: Interrupted(), is_due)


@contextlib.contextmanager
def giving_up_after(seconds: float | None, what: str) -> Iterator[None]:
    """For a call whose likely fault is a hang, which then costs less than the time limit.

    Raises:
        Stalled: The time ran out, whatever the framework made of the interruption.
    """
    if seconds is None or not can_interrupt():
        yield
        return
    until, stacks = time.monotonic() + seconds, []

    def give_up(frame: FrameType | None) -> BaseException:
        stacks.append(describe_frames(frame))
        return _GivenUp()

    try:
        with _raising(give_up, lambda: time.monotonic() > until):
            yield
    finally:
        if stacks:
            retire_process()
            message = f"{what}: got neither a result nor an exception in {seconds:.3g} s"
            raise Stalled("\n".join([message, *stacks[0]])) from None


@contextlib.contextmanager
def _raising(
    make: Callable[[FrameType | None], BaseException], is_due: Callable[[], object]
) -> Iterator[None]:
    is_inside, thread = True, threading.get_ident()

    def handle(number: int, frame: FrameType | None) -> None:
        if is_inside:
            raise make(frame)

    def look() -> object:
        if due := is_due():
            signal.pthread_kill(thread, _SIGNAL)
        return due

    previous = signal.signal(_SIGNAL, handle)
    try:
        with watching(look, 0.1):
            try:
                yield
            finally:
                is_inside = False
    finally:
        signal.signal(_SIGNAL, previous)
