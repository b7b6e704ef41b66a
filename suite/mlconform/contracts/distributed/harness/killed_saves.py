"""Kill one rank at a chosen moment of a save, from inside that rank."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from mlconform.contracts.distributed.harness.records import FileChange

_VERBS = {"open": "write", "os.rename": "rename", "os.remove": "delete", "os.rmdir": "delete"}
_QUIET_SECONDS = 0.4
_TORCH_SAVE = "torch.serialization"


class Watch(NamedTuple):
    """From an update on, every rank notes the changes that Python code makes to the folder."""

    after_update: int
    victim: int | None = None
    at_change: int = 0
    """Counted from 1. At 0 it dies in its first write, even one that native code makes."""


def watch(plan: Watch, rank: int, folder: Path, note: Callable[[object], None]) -> None:
    pid, count = os.getpid(), 0

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal count
        if event in _VERBS and os.getpid() == pid and (path := _changed(event, arguments, folder)):
            count += 1
            note(FileChange(_VERBS[event], path))
            # Rank 0 goes first. Otherwise chance decides whether it mends a file that both write.
            if rank and (rank, count) == (plan.victim, max(plan.at_change, 1)):
                wait_for_quiet(folder, _QUIET_SECONDS)
            if (rank, count) == (plan.victim, plan.at_change):
                _die_in_the_next_write() if event == "open" else os.kill(pid, signal.SIGKILL)

    def before_torch_saves(frame: FrameType, *_: object) -> None:
        """It opens its file in native code, which raises no audit event."""
        if frame.f_code.co_qualname == "save" and frame.f_globals.get("__name__") == _TORCH_SAVE:
            sys.setprofile(None)
            wait_for_quiet(folder, _QUIET_SECONDS)

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it.
    sys.addaudithook(audit)
    if (rank, 0) == (plan.victim, plan.at_change):
        if rank:
            sys.setprofile(before_torch_saves)
        _die_in_the_next_write()


def _changed(event: str, arguments: tuple[Any, ...], folder: Path) -> str | None:
    if isinstance(arguments[0], int) or (
        event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    ):
        return None
    path = Path(os.fsdecode(arguments[0]))
    if path.is_relative_to(folder):
        return str(path.relative_to(folder))
    # shutil.rmtree names each file from the descriptor of its folder.
    return str(path) if _VERBS[event] == "delete" and arguments[1] >= 0 else None


def _die_in_the_next_write() -> None:
    """The kernel kills a process whose file outgrows its limit, so the file gets one byte."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for standard in (1, 2):
        os.dup2(nowhere, standard)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))


def wait_for_quiet(folder: Path, seconds: float) -> None:
    earlier = None
    while seconds and earlier != (earlier := sizes(folder)):
        time.sleep(seconds)


def sizes(folder: Path) -> dict[Path, tuple[int, int]]:
    """Of each file, with the time of its last change."""
    found = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            if path.is_file():
                found[path] = path.stat().st_size, path.stat().st_mtime_ns
    return found
