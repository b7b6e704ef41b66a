"""What the supervisor and its runner send each other.

The runner answers `Start` with the profiles or a `UsageError`, `Smoke` and a `PlannedCase` with
a `Finding`, and `STOP` with `STOP`. Before any answer it may send `ALIVE`, or `SPOILED` to be
replaced after that answer.
"""

import signal
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mlconform.adapter import Device
from mlconform.settings import Settings

ALIVE = "alive"
SPOILED = "spoiled"
STOP = "stop"
DUMP_STACK = signal.SIGUSR2

ALIVE_INTERVAL = 0.1
"""Seconds between two `ALIVE`s at the least, so that a long run of quick calls stays cheap."""


@dataclass(frozen=True)
class Start:
    settings: Settings
    components: Collection[str]
    stack_file: Path


@dataclass(frozen=True)
class Smoke:
    component: str
    device: Device
