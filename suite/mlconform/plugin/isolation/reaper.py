"""End every process that carries a tag in its environment.

As a script, it waits for its standard input to close, which happens however the supervisor
dies. It is a process of its own because a runner that hangs in C code runs no thread.
"""

import contextlib
import shutil
import sys
import time

import psutil

# A process in uninterruptible I/O can outlast any wait.
_GIVE_UP_SECONDS = 10


def _tagged(tag: str) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if tag in process.environ():
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def sweep(tag: str) -> None:
    """Kill the tagged processes and their descendants, again and again while they multiply."""
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    victims: set[psutil.Process] = set()
    while victims := set(filter(_is_alive, victims | _tagged(tag))):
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
