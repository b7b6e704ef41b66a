"""Operations on `row` and `data` that make something go wrong, in a source or in a map."""

import contextlib
import os
import queue
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mlconform.checking import Array
from mlconform.contracts.pipeline.harness.sources import Numbered
from mlconform.contracts.pipeline.recipe import Map, Row, Table

Event = Callable[[Array, Array], Row]
Action = Callable[[], None]


def as_map(event: Event, workers: int) -> Map:
    return Map((event,), ("row", "data"), workers)


def struck_by(event: Event, rows: int, workers: int) -> tuple[Table, list[Map]]:
    """The event is in a map if there are workers, and otherwise in the source."""
    if workers > 1:
        return Numbered(rows).table(), [as_map(event, workers)]
    return Numbered(rows, on_read=event).table(), []


@dataclass(frozen=True)
class Failure:
    rows: Collection[int]
    kind: Callable[[str], Exception] = ValueError
    mended: Path | None = None
    """Once this file exists, no row fails."""

    def __call__(self, row: Array, data: Array) -> Row:
        if int(row) in self.rows and not (self.mended and self.mended.exists()):
            raise self.kind(f"planted in row {row}")
        return row, data


@dataclass(frozen=True)
class AtRow:
    row: int
    action: Action

    def __call__(self, row: Array, data: Array) -> Row:
        if row == self.row:
            self.action()
        return row, data


class QueueOrPipeError(TimeoutError, BrokenPipeError, EOFError, queue.Empty, queue.Full):
    """What a pipeline catches from its own queues and pipes. A user's I/O raises these too."""


def cannot_pickle() -> None:
    raise OSError("planted: this value cannot be sent to another process")


class UnpicklableError(Exception):
    def __reduce__(self) -> Any:
        cannot_pickle()


class UnloadableError(Exception):
    def __reduce__(self) -> Any:
        return cannot_pickle, ()


def nothing() -> None:
    pass


def _arrived(action: Action, value: object) -> object:
    action()
    return value


class _Traveller(np.ndarray[Any, Any]):
    sending: Action = staticmethod(nothing)
    arriving: Action = staticmethod(nothing)

    def __reduce_ex__(self, protocol: object) -> Any:
        self.sending()
        return _arrived, (self.arriving, np.array(self))


@dataclass(frozen=True)
class InTransit:
    """The data of one row acts when it is pickled or unpickled. A plain copy of it is harmless."""

    row: int
    sending: Action = nothing
    arriving: Action = nothing

    def __call__(self, row: Array, data: Array) -> Row:
        if row != self.row:
            return row, data
        traveller = data.view(_Traveller)
        traveller.sending, traveller.arriving = self.sending, self.arriving
        return row, traveller


@dataclass(frozen=True)
class OnArrival:
    """An operation that acts whenever it is unpickled itself."""

    action: Action

    def __call__(self, row: Array, data: Array) -> Row:
        return row, data

    def __reduce__(self) -> Any:
        return _rebuilt, (self.action,)


def _rebuilt(action: Action) -> OnArrival:
    action()
    return OnArrival(action)


@dataclass(frozen=True)
class Grave:
    """Names the worker processes that the check has ended."""

    file: Path
    consumer: int = field(default_factory=os.getpid)

    def kill(self, *processes: int) -> None:
        self.file.write_text(" ".join(map(str, processes)))
        for process in processes:
            with contextlib.suppress(ProcessLookupError):  # The first death may end the others.
                os.kill(process, signal.SIGKILL)

    def kill_this_worker(self) -> None:
        if self._is_the_first_worker():
            os.kill(os.getpid(), signal.SIGKILL)

    def exit_this_worker(self) -> None:
        if self._is_the_first_worker():
            os._exit(0)

    def _is_the_first_worker(self) -> bool:
        if os.getpid() == self.consumer:
            return False
        try:
            with self.file.open("x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            return False
        return True

    def is_quiet(self) -> bool:
        """Whether no death is under way. The parent hears of one when the last thread has gone."""
        dead = self.file.read_text().split() if self.file.exists() else []
        return not any(is_alive(int(process)) for process in dead)


def is_alive(pid: int) -> bool:
    import psutil  # Late, since each of the target's workers imports this module.

    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
