"""End every process that carries a tag in its environment.

As a script, it waits for its standard input to close, which happens however the user's process
dies. It is a process of its own because a runner that hangs in C code runs no thread.
"""

import contextlib
import os
import shutil
import sys
import time
import uuid

import psutil

# A process in uninterruptible I/O can outlast any wait.
_GIVE_UP_SECONDS = 10


def new_tag() -> str:
    """The name of a variable, so that a run inside a run keeps the outer tags too."""
    return f"MLCONFORM_TAG_{uuid.uuid4().hex}"


def _tagged(tag: str, session: int | None) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            process = psutil.Process(pid)
            if process not in found and (os.getsid(pid) == session or tag in process.environ()):
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def sweep(tag: str, session: int | None = None, *, spare_leader: bool = False) -> None:
    """Kill the tagged processes and their descendants, again and again while they multiply.

    A fork shows the environment that its ancestor started with, and is found by its `session`.
    """
    spared = session if spare_leader else None
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    victims: set[psutil.Process] = set()
    while victims := {
        each for each in victims | _tagged(tag, session) if each.pid != spared and _is_alive(each)
    }:
        for process in victims:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if time.monotonic() > deadline:
            return
        time.sleep(0.005)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    sweep(sys.argv[1])
    shutil.rmtree(sys.argv[2], ignore_errors=True)
