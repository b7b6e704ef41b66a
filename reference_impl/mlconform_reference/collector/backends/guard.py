"""A process between the collector and each worker, which leaves nothing behind.

It runs no code of the user's, so it still acts when the worker hangs in C or is killed. As a
subreaper it adopts orphans, so no descendant escapes by `setsid` or a double fork.
"""

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import tempfile
import time
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_LOOK_FOR_PARENT_SECONDS = 0.5
# A process in uninterruptible I/O can outlast any wait.
GIVE_UP_SECONDS = 3.0


def kill_descendants(root: int, spare: int | None = None) -> None:
    """Again and again, while they multiply."""
    deadline = time.monotonic() + GIVE_UP_SECONDS
    while (victims := _living_descendants(root, spare)) and time.monotonic() < deadline:
        for process in victims:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.001)


def _living_descendants(root: int, spare: int | None) -> list[psutil.Process]:
    living = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(root).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid != spare and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
    return living


def fork_under_guard(parent: int) -> None:
    """Return in a new child. This process guards it, and ends with the same status."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no status is kept.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    folder = tempfile.mkdtemp(prefix="collector-")
    if not (worker := os.fork()):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        return
    status = _watch(worker, parent)
    kill_descendants(os.getpid())
    _reap()
    shutil.rmtree(folder, ignore_errors=True)
    _end_with(status)


def _watch(worker: int, parent: int) -> int:
    # The kernel can signal a parent's death, but does so when the thread that started us ends.
    while os.getppid() == parent:
        event = signal.sigtimedwait(_SIGNALS, _LOOK_FOR_PARENT_SECONDS)
        if event and event.si_signo != signal.SIGCHLD:
            return -event.si_signo
        if event and (status := _reap().get(worker)) is not None:
            return status
    return 1


def _reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The worker's core is the one to keep.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status)
