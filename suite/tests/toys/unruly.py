"""Targets that misbehave when they are asked for a decay of 0.5, which EMA-32 does."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from toys.sound import Minimal

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


def note_pids(*pids):
    """Renamed into place, so that a test which waits for the file reads all of it."""
    Path("pids.partial").write_text(" ".join(map(str, pids)))
    Path("pids.partial").rename("pids")


def start_children():
    escaped = subprocess.Popen(SLEEPER, start_new_session=True)
    untagged = subprocess.Popen(SLEEPER, env={})
    forked = os.fork()  # Holds the runner's pipe open.
    if forked == 0:
        time.sleep(600)
        os._exit(0)
    note_pids(os.getpid(), escaped.pid, untagged.pid, forked)


def deep_down(depth=60):
    return deep_down(depth - 1) if depth else spin_in_c()


def spin_in_c():
    """Holds the GIL, so that no thread and no Python signal handler gets to run."""
    while True:
        ctypes.PyDLL(None).sleep(600)


def fork_helpers():
    for ending, status in ((sys.exit, 0), (lambda: sys.exit(3), 3), (lambda: 1 / 0, 1)):
        if not (child := os.fork()):
            ending()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status


def raise_interrupt():
    raise KeyboardInterrupt


def raise_markup():
    print("chatter from the framework")
    raise ValueError("[bold red]<b>&amp;[/] \x1b[2J caf\xe9 \udcff")


def import_absent_package():
    import a_package_that_is_absent  # noqa: F401


def misbehaving(*actions):
    class Unruly(Minimal):
        def average(self, model, schedule):
            if schedule.decay == 0.5:
                for action in actions:
                    action()
            return super().average(model, schedule)

    return Unruly


hangs = misbehaving(start_children, deep_down)
segfaults = misbehaving(start_children, lambda: ctypes.string_at(0))
exits = misbehaving(start_children, lambda: sys.exit(0))
exits_at_once = misbehaving(start_children, lambda: os._exit(0))
is_killed = misbehaving(start_children, lambda: os.kill(os.getpid(), signal.SIGKILL))
interrupts_itself = misbehaving(start_children, raise_interrupt)
forks_helpers = misbehaving(fork_helpers)
leaks_children = misbehaving(start_children)
raises_markup = misbehaving(raise_markup)
lacks_a_package = misbehaving(import_absent_package)


class Slow(Minimal):
    """Takes longer than the time limit in all, but answers every call within it."""

    def model(self, tensors, device):
        time.sleep(0.8)
        return super().model(tensors, device)
