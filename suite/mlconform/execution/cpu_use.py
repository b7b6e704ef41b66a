"""How many cores there are to use, and which runners are using one."""

import contextlib
import time
from collections.abc import Collection

import loky
import psutil

_MOST_WORKERS = 8
_BYTES_PER_WORKER = 2e9
_IDLE_BELOW = 0.1
"""A share of one core."""


def default_workers() -> int:
    """loky heeds a container's CPU quota, which the number of cores does not show."""
    by_memory = int(psutil.virtual_memory().available / _BYTES_PER_WORKER)
    return max(1, min(int(loky.cpu_count()), by_memory, _MOST_WORKERS))


def cpu_seconds(pid: int) -> float:
    """Of a process and its descendants."""
    seconds = 0.0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            seconds += sum(process.cpu_times()[:4])
    return seconds


class CpuMeter:
    def __init__(self) -> None:
        self._readings: dict[int, float] = {}
        self._time = time.monotonic()

    def idle_since_last_time(self, roots: Collection[int]) -> set[int]:
        """Those processes that, with their descendants, have used next to no CPU."""
        readings, runnable = dict.fromkeys(roots, 0.0), set()
        root_of = {root: root for root in roots}
        # Each comes after its parent.
        for process in psutil.Process().children(recursive=True) if roots else ():
            with contextlib.suppress(psutil.Error), process.oneshot():
                if root := root_of.get(process.pid) or root_of.get(process.ppid()):
                    root_of[process.pid] = root
                    readings[root] += sum(process.cpu_times()[:4])
                    # On a busy machine it may want a core and get none.
                    if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                        runnable.add(root)
        allowed = _IDLE_BELOW * (time.monotonic() - self._time)
        earlier, self._readings, self._time = self._readings, readings, time.monotonic()
        measured = (readings.keys() & earlier.keys()) - runnable
        return {root for root in measured if abs(readings[root] - earlier[root]) < allowed}
