"""A round's folder, in which jobs and their children say what they do, and wait for the check."""

import contextlib
import json
import os
import signal
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

# Among the fields of /proc/ID/stat that follow the name.
_STATE, _THREADS, _START_TIME = 0, 17, 19


class Process(NamedTuple):
    """A process or a thread. Its start time tells it from a later one with the same ID."""

    id: int
    born: int

    @classmethod
    def of(cls, number: int) -> Self:
        return cls.parse(Path(f"/proc/{number}/stat").read_text())

    @classmethod
    def parse(cls, stat: str) -> Self:
        return cls(int(stat.split()[0]), int(stat.rpartition(")")[2].split()[_START_TIME]))

    def is_alive(self) -> bool:
        fields = self._status()
        return fields is not None and fields[_STATE] not in "ZX"

    def has_ended_fully(self) -> bool:
        """Its parent hears of its death only when its last thread has gone."""
        fields = self._status()
        return fields is None or (fields[_STATE] in "ZX" and int(fields[_THREADS]) <= 1)

    def is_still(self) -> bool:
        """Whether each of its threads is stopped or asleep."""
        try:
            stats = [path.read_text() for path in Path(f"/proc/{self.id}/task").glob("*/stat")]
        except OSError:
            return False
        return all(stat.rpartition(")")[2].split()[_STATE] not in "RD" for stat in stats)

    def _status(self) -> list[str] | None:
        try:
            stat = Path(f"/proc/{self.id}/stat").read_text()
        except OSError:
            return None
        return stat.rpartition(")")[2].split() if self.parse(stat) == self else None

    def kill(self, how: int = signal.SIGKILL) -> None:
        if self.id != os.getpid() and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.id, how)


def living(processes: Iterable[Process]) -> list[Process]:
    return [process for process in processes if process.is_alive()]


class Event(NamedTuple):
    item: str
    process: Process
    thread: Process
    facts: dict[str, Any]


@dataclass(frozen=True)
class Log:
    folder: Path

    @property
    def gate(self) -> Path:
        """Jobs that are held go on when this exists."""
        return self.folder / "gate"

    @property
    def children_file(self) -> Path:
        """Each child appends its /proc/ID/stat."""
        return self.folder / "children"

    def add(self, kind: str, item: str, **facts: object) -> None:
        who = Process.of(os.getpid()), Process.of(threading.get_native_id())
        line = json.dumps([kind, item, *who, facts]) + "\n"
        # One write, so that the lines of several workers do not mix.
        with (self.folder / "events").open("ab", buffering=0) as file:
            file.write(line.encode())

    def events(self, kind: str) -> list[Event]:
        lines = (line for line in _lines(self.folder / "events") if line.startswith(f'["{kind}"'))
        return [
            Event(item, Process(*process), Process(*thread), facts)
            for _, item, process, thread, facts in map(json.loads, lines)
        ]

    def items(self, kind: str) -> list[str]:
        """In order, and each once even if its job was retried."""
        return list(dict.fromkeys(event.item for event in self.events(kind)))

    def workers(self) -> set[Process]:
        """The other processes in which jobs have started."""
        return {event.process for event in self.events("start") if event.process.id != os.getpid()}

    def children(self) -> list[Process]:
        return [Process.parse(line) for line in _lines(self.children_file)]

    def release(self) -> None:
        """Let every job go on. A child that logs itself after this sees the gate, and ends."""
        self.gate.touch()
        for child in self.children():
            child.kill()


def _lines(path: Path) -> list[str]:
    """Without one that is still being written."""
    try:
        return path.read_text().split("\n")[:-1]
    except FileNotFoundError:
        return []
