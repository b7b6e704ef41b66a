"""A job and a policy that go wrong on their way to a worker, inside the framework's own code."""

import contextlib
import functools
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from mlconform.contracts.collector.harness.event_log import Log, Process
from mlconform.contracts.collector.harness.job import job
from mlconform.contracts.collector.harness.job_steps import COMPLAINT

Effect = Literal["unserialisable", "unrebuildable", "deadly"]


@dataclass(frozen=True)
class Trap:
    """It acts only while it is armed, and never kills the process that made it."""

    log: Log
    effect: Effect
    victims: frozenset[Process] | None = None
    """With these, it acts once, in one of them. Other processes may only pass a message on."""
    main: int = field(default_factory=os.getpid)

    @property
    def _switch(self) -> Path:
        return self.log.folder / "armed"

    @property
    def has_acted(self) -> bool:
        return bool(self.log.events("trap"))

    def arm(self) -> Self:
        self._switch.touch()
        return self

    def disarm(self) -> None:
        self._switch.unlink(missing_ok=True)

    def on_departure(self) -> None:
        if self.effect == "unserialisable" and self._switch.exists():
            self._act()

    def on_arrival(self) -> None:
        if os.getpid() == self.main or self.effect == "unserialisable":
            return
        if self.victims is None:
            if self._switch.exists():
                self._act()
        elif Process.of(os.getpid()) in self.victims:
            with contextlib.suppress(FileNotFoundError):
                self._switch.unlink()  # Only one process can.
                self._act()

    def _act(self) -> None:
        self.log.add("trap", "")
        if self.effect == "deadly":
            os.kill(os.getpid(), signal.SIGKILL)
        raise TypeError(COMPLAINT)


class TrappedPolicy(bytes):
    """Plain bytes to a framework that does not pickle it."""

    trap: Trap

    def __new__(cls, content: bytes, trap: Trap) -> Self:
        policy = super().__new__(cls, content)
        policy.trap = trap
        return policy

    def __reduce__(self) -> tuple[Any, ...]:
        self.trap.on_departure()
        return _arrive, (TrappedPolicy, bytes(self), self.trap)


class TrappedJob:
    def __init__(self, trap: Trap) -> None:
        # A framework that sends a function by its name gets the plain job.
        functools.update_wrapper(self, job)
        self.trap = trap

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return job(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        self.trap.on_departure()
        return _arrive, (TrappedJob, self.trap)


def _arrive(kind: type, *arguments: Any) -> object:
    arrived = kind(*arguments)
    arrived.trap.on_arrival()
    return arrived
