"""Operations that show when and where they ran. Files carry their signals between processes."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mlconform.checking import Array, wait_until
from mlconform.contracts.pipeline.recipe import Map, Row


def _int64(*values: int) -> Row:
    return tuple(np.array(value, np.int64) for value in values)


def unchanged(*values: Array) -> Row:
    return values


def on_workers(workers: int) -> list[Map]:
    """The stages that bring in so many workers, and do nothing else."""
    return [Map((unchanged,), ("row",), workers)] if workers > 1 else []


def count_in(row: Array, mark: Array) -> Row:
    """Turns a blank mark into the row's number, if it is applied exactly once."""
    return _int64(int(row), int(mark + row + 1))


def is_kept(row: Array | int) -> bool:
    """Drops single rows, and a run that is longer than a batch, a chunk or a prefetch."""
    return bool(row % 3 != 1 and not 10 <= row < 30)


@dataclass(frozen=True)
class NamesItsProcess:
    operation: Callable[[Array, Array], Row]

    def __call__(self, row: Array, data: Array, mark: Array) -> Row:
        return *self.operation(row, data), *_int64(os.getpid())


@dataclass(frozen=True)
class Straggler:
    """Row 0 waits until a later row is done, and marks whether one was. Some others are slow."""

    signal: Path
    patience: float

    def __call__(self, row: Array, overtaken: Array) -> Row:
        if row == 0:
            return _int64(0, wait_until(self.signal.exists, self.patience))
        if row % 23 == 5:
            time.sleep(0.005)
        self.signal.touch()
        return row, overtaken


@dataclass(frozen=True)
class Clock:
    """Counts the updates begun. It does not go through a callback, which may itself be broken."""

    file: Path

    def tick(self) -> int:
        with self.file.open("ab") as file:
            file.write(b"u")
        return self.now()

    def now(self) -> int:
        return self.file.stat().st_size


@dataclass(eq=False)
class Policy:
    """What a training loop steers: the callback sets a state, and the map stamps rows with it."""

    clock: Clock
    callback_seconds: float = 0.0
    state: int = 0
    received: list[Any] = field(default_factory=list)

    def stamp(self, time: Array, state: Array) -> Row:
        return _int64(self.clock.now(), self.state)

    def update(self, data: Any) -> None:
        self.received.append(data)
        time.sleep(self.callback_seconds)
        if isinstance(data, dict):
            if data.get("fail"):
                raise ValueError("planted in the callback")
            self.state = data["update"]
