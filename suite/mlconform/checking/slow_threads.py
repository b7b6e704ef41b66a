"""Make a background writer as slow as it can be, by holding each new thread at its start.

A thread goes on once the caller's thread waits. So training gets as far ahead of a save as the
trainer lets it, and a trainer that waits for its threads loses a moment and nothing else.
"""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_IDLE_SECONDS = 0.05
# For a caller that polls, and so never looks idle.
_MOST_POLLS = 100
_FILE_CHANGES = {"open", "write", "close", "replace", "rename", "unlink", "remove", "rmdir"}


def _heed_a_stop(frame: object, event: str, function: object) -> None:
    """A SIGSTOP goes to the main thread, and until that has a core, this one would write on."""
    if event == "c_return" and getattr(function, "__name__", "") in _FILE_CHANGES:
        # A thread that changes its signal mask looks for pending signals itself.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def slow_threads(*, holds: bool = True) -> Iterator[None]:
    """Without `holds`, they only stand still as soon as their process is told to."""
    caller = time.pthread_getcpuclockid(threading.get_ident())
    status = Path(f"/proc/self/task/{threading.get_native_id()}/status")
    has_left, before = threading.Event(), threading.getprofile()

    def hold(*event: object) -> None:
        sys.setprofile(_heed_a_stop)
        for _ in range(_MOST_POLLS):
            used = time.clock_gettime_ns(caller)
            if has_left.wait(_IDLE_SECONDS):
                return
            # A caller that only waits for a core or for the disk is not idle.
            if "State:\tS" in status.read_text() and time.clock_gettime_ns(caller) == used:
                return

    threading.setprofile(hold if holds else _heed_a_stop)
    try:
        yield
    finally:
        threading.setprofile(before)
        has_left.set()
