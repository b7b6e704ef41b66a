"""Jobs for the reference collector's tests. Workers import this, so it imports little."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from mlconform_reference.collector import Trajectory

ROOTS = [
    Path(__file__).parent,
    *(Path(__file__).parents[2] / name for name in ("reference_impl", "fixtures")),
]
STORED = Path(__file__).parent / "stored/format-1/collector"
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, ROOTS))}


def obey(task):
    """The policy is a function of the task. What it returns, if anything, is the trajectory."""
    if task.policy is None:
        return {"main": Trajectory(100)}
    return {"main": task.policy(task) or Trajectory(80, [1])}


def idle(task):
    pass


def note_pid(folder, pid=None):
    (folder / f"pid-{pid or os.getpid()}").touch()


def noted(folder):
    return [int(path.name[4:]) for path in folder.glob("pid-*")]


def start_daemon(folder):
    """A sleeper that leaves its session, its parent and its environment behind."""
    script = f'setsid env -i /bin/sleep 3600 >/dev/null 2>&1 & touch "{folder}/pid-$!"'
    subprocess.run(["sh", "-c", script], check=True)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_python(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=ENVIRONMENT, text=True, **options
    )
