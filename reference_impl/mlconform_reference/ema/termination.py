"""Put off the end that SIGTERM asks for, until a checkpoint is written."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STATUS = 128 + signal.SIGTERM


@contextmanager
def noting_sigterm() -> Iterator[threading.Event]:
    """The event is set by the signal. A program that handles the signal itself keeps doing so."""
    received, owner = threading.Event(), os.getpid()
    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )

    def handle(*_: object) -> None:
        if os.getpid() != owner:  # A forked child has inherited this.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        # A launcher signals a loader's workers too, at whose death torch would raise at once.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        received.set()

    if is_ours:
        signal.signal(signal.SIGTERM, handle)
    try:
        yield received
    finally:
        if is_ours and signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if received.is_set():
        raise SystemExit(STATUS)
