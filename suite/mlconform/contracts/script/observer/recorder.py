"""Write one process's events, each with the user's line, and count how far it has come."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from .events import Broke, Event, Plan, Stopped

MOST_STEPS, MOST_SECONDS = 2000, 60
_FEWEST_STEPS, _STEPS_AFTER_A_SAVE = 12, 4
_NOT_THE_USERS = (str(Path(__file__).parent), str(Path(os.__file__).parent), "<")


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _users_file(name: str) -> str | None:
    is_installed = "/site-packages/" in name or "/dist-packages/" in name
    return None if is_installed or name.startswith(_NOT_THE_USERS) else os.path.realpath(name)


def users_line() -> str:
    """The innermost one. If the whole script is an installed package, the outermost of that."""
    installed = ""
    for frame in stack():
        name = frame.f_code.co_filename
        if path := _users_file(name):
            return f"{path}:{frame.f_lineno}"
        if "-packages/" in name and "/torch/" not in name:
            installed = f"{name}:{frame.f_lineno}"
    return installed


class Recorder:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.step, self.rank = 0, 0
        self.is_dying = False
        """Set in the fatal write, after which no file can grow."""
        self.epochs = 0
        """Those of a loader in which there has been an update."""
        self.has_diverged = False
        """Then it runs on, to show whether it saves such weights."""
        self._saves: list[int] = []
        self._began = 0.0
        self._file: tuple[int, int] | None = None

    def record(self, event: Event) -> None:
        if self.is_dying:
            return
        event.step, event.line = self.step, users_line()
        if not self._file or self._file[0] != os.getpid():
            path, flags = (
                f"{self.plan.traces}/{os.getpid()}",
                os.O_WRONLY | os.O_CREAT | os.O_APPEND,
            )
            self._file = os.getpid(), os.open(path, flags)
        os.write(self._file[1], json.dumps([type(event).__name__, vars(event)]).encode() + b"\n")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An exception of the observer's must not look like one of the script's."""
        try:
            yield
        except Exception:
            self.record(Broke(traceback.format_exc()))

    def note_save(self) -> None:
        if len(self._saves) < 2 and self.step not in (0, *self._saves):
            self._saves.append(self.step)

    def before_next_step(self) -> None:
        """Stand still if the run is to end here. Other threads go on, and may finish a save."""
        if self.is_dying:  # The write was too short to be fatal.
            os.kill(os.getpid(), signal.SIGKILL)
        self._began = self._began or time.monotonic()
        if self._has_seen_enough() if self.plan.steps is None else self.step >= self.plan.steps:
            self.record(Stopped())
            while True:
                time.sleep(60)

    def _has_seen_enough(self) -> bool:
        if self.step >= MOST_STEPS or time.monotonic() > self._began + MOST_SECONDS:
            return True
        has_saves = len(self._saves) == 2 and self.step >= self._saves[1] + _STEPS_AFTER_A_SAVE
        is_far = self.step >= _FEWEST_STEPS and self.epochs not in (1, 2)
        return has_saves and is_far and not self.has_diverged
