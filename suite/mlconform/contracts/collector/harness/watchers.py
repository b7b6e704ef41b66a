"""Threads that act while a call into the collector is under way."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from mlconform.checking import in_thread, restart_clock, while_importing
from mlconform.contracts.collector.harness.event_log import Log

# Not SIGINT, which may be ignored here or have a handler of the framework's.
_INTERRUPTION = signal.SIGRTMIN


class Interrupted(KeyboardInterrupt):
    """Unlike a user's Ctrl-C, it does not end the run."""


@contextlib.contextmanager
def watching(is_finished: Callable[[], object], every: float) -> Iterator[None]:
    """Call this at intervals, until it returns true or the block ends."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(every) and not is_finished():
            pass

    watcher = in_thread(watch)
    try:
        yield
    finally:
        done.set()
        watcher.result()


def can_interrupt() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def interrupting(is_due: Callable[[], object]) -> Iterator[None]:
    """Raise `Interrupted` in the block once, wherever it then is, as Ctrl-C would."""
    is_inside, thread = True, threading.get_ident()

    def handle(*_: object) -> None:
        if is_inside:
            raise Interrupted

    def look() -> object:
        if due := is_due():
            signal.pthread_kill(thread, _INTERRUPTION)
        return due

    previous = signal.signal(_INTERRUPTION, handle)
    try:
        with watching(look, 0.1):
            try:
                yield
            finally:
                is_inside = False
    finally:
        signal.signal(_INTERRUPTION, previous)


def while_jobs_end(log: Log) -> contextlib.AbstractContextManager[None]:
    """Restart the time limit as long as more items get done, since speed is no requirement."""
    ended = 0

    def look() -> None:
        nonlocal ended
        if ended < (ended := len(log.items("end"))):
            restart_clock()

    return watching(look, 1)


@contextlib.contextmanager
def releasing(log: Log, seconds: float | None) -> Iterator[None]:
    """Let the held jobs go after `seconds`, so that a call that waits for them fails, not hangs."""
    timer = threading.Timer(threading.TIMEOUT_MAX if seconds is None else seconds, log.release)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def importing_until(is_over: Callable[[], object]) -> Iterator[None]:
    """Stop the clock for other processes' imports, but only until `is_over`."""
    done = threading.Event()

    def stop_the_clock() -> None:
        with while_importing():
            while not done.wait(0.5) and not is_over():
                pass

    keeper = in_thread(stop_the_clock)
    try:
        yield
    finally:
        done.set()
        keeper.result()
