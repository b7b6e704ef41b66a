"""All runners of one run, and the guarantee that none of their processes outlives it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from mlconform.core.settings import Settings
from mlconform.core.waiting import in_thread
from mlconform.execution import reaper
from mlconform.execution.loading import AdapterSource
from mlconform.execution.process import POLL_SECONDS, child_environment
from mlconform.execution.runners import Runner, RunnerFactory

# A Unix socket's path may have 107 bytes. Our two folders take 28, and multiprocessing's 32 more.
_LONGEST_TEMPORARY_PATH = 40

_Value = TypeVar("_Value")


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.keeps_one_runner = False
        """Set where a runner may hold a device that the next one needs."""
        self._settings = settings
        self._factories: list[RunnerFactory] = []
        self._idle: dict[str, list[Runner]] = defaultdict(list)
        self._lock = threading.Lock()
        self._threads: list[Future[object]] = []
        self._tag = reaper.new_tag()
        self._scratch = _make_scratch()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, self._tag, self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env=child_environment(),
        )

    def in_background(self, action: Callable[[], _Value]) -> Future[_Value]:
        """On a thread that `close` waits for."""
        future = in_thread(action)
        self._threads.append(future)  # type: ignore[arg-type]
        return future

    def load(self, source: AdapterSource) -> RunnerFactory:
        self._factories.append(
            factory := RunnerFactory(self._settings, source, self._scratch, self._tag)
        )
        return factory

    def has_idle_runner(self, component: str) -> bool:
        return bool(self._idle.get(component))

    def take(self, component: str) -> Runner:
        """The runner that was used last, whose caches are the warmest, or else a new one."""
        with self._lock:
            if self._idle[component]:
                return self._idle[component].pop()
        if self.keeps_one_runner:
            self._end_all_idle_runners()
        return next(each for each in self._factories if component in each.components).new_runner()

    def give_back(self, component: str, runner: Runner) -> None:
        if runner.is_retired:
            runner.close()
        else:
            with self._lock:
                self._idle[component].append(runner)

    def end_idle_runners(self, component: str) -> None:
        with self._lock:
            runners, self._idle[component] = self._idle[component], []
        for runner in runners:
            runner.close()

    def _end_all_idle_runners(self) -> None:
        for component in list(self._idle):
            self.end_idle_runners(component)

    def close(self) -> None:
        try:
            # Again and again, since a thread may be about to start a process.
            while wait(self._threads, POLL_SECONDS).not_done:
                reaper.sweep(self._tag)
            self._end_all_idle_runners()
            for factory in self._factories:
                factory.close()
        finally:
            self._reaper.communicate()


def _make_scratch() -> Path:
    """Under a long path a DataLoader's workers cannot make their sockets, and it seems hung."""
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMPORARY_PATH:
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="mlconform-", dir="/tmp"))
    return Path(tempfile.mkdtemp(prefix="mlconform-"))
