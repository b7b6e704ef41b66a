"""End a call that waits for too long, without moving it to another thread.

A framework may rely on the main thread for its errors. A wait in native code is not interrupted,
and runs into the time limit.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator

# No framework uses it, and one that comes late is ignored.
_SIGNAL = signal.SIGURG


class Interrupted(BaseException):
    """Not an Exception, which the code under test might catch."""


def _interrupt(*arguments: object) -> None:
    raise Interrupted


@contextlib.contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), _SIGNAL])
    timer.daemon = True
    before = signal.signal(_SIGNAL, _interrupt)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(_SIGNAL, before)
