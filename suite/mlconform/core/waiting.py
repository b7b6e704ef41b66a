"""Wait for what another thread or process does."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

_Value = TypeVar("_Value")


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def in_thread(action: Callable[[], _Value]) -> Future[_Value]:
    """A daemon, unlike an executor's threads, since the action may never return."""
    future: Future[_Value] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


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
