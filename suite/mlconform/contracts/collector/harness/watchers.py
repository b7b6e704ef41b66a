"""Threads that act while a call into the collector is under way."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from mlconform.checking import in_thread, restart_clock, watching, while_importing
from mlconform.contracts.collector.harness.event_log import Log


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
