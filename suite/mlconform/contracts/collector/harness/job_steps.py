"""What a check can make a job do. Each of these survives pickling.

Every worker imports this, so the classes generate no method but `__init__`.
"""

import importlib
import math
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from mlconform.contracts.collector.harness.event_log import Log, living
from mlconform.contracts.collector.harness.job import Work
from mlconform.contracts.collector.protocol import Stat
from mlconform.core.waiting import wait_until

COMPLAINT = "the planted error 7f3a"
LARGE = 8 << 20
"""More bytes than any pipe or socket holds."""

# $1 is the file of children and $2 the gate.
SLEEPER = 'read -r stat </proc/$$/stat; echo "$stat" >>"$1"; [ -e "$2" ] || exec sleep 3600'
DEAF_SLEEPER = f"trap '' TERM INT HUP; {SLEEPER}"
# It is never silent for long, which must not keep its timeout from coming.
TALKER = SLEEPER.replace("exec sleep 3600", "while echo; do sleep 0.2; done")
# The grandchild does not hold the child's pipes, on which a sound framework might wait.
NESTED_SLEEPER = f"""sh -c '{SLEEPER}' sh "$@" >/dev/null 2>&1 & wait"""


@dataclass(eq=False, repr=False)
class Sleep:
    seconds: float

    def __call__(self, work: Work) -> None:
        time.sleep(self.seconds)


@dataclass(eq=False, repr=False)
class Await:
    """Go on when so many jobs have logged an event, or else log "gave-up"."""

    kind: str
    count: int
    seconds: float

    def __call__(self, work: Work) -> None:
        log = work.plan.log

        def is_over() -> bool:
            return len(log.items(self.kind)) >= self.count or bool(log.events("gave-up"))

        if not wait_until(is_over, self.seconds):
            work.note("gave-up", count=len(log.items(self.kind)))


def hold(work: Work) -> None:
    """Stay in the worker until the check says so. No child could be killed to end this."""
    work.note("held")
    log = work.plan.log
    while log.folder.exists() and not log.gate.exists():
        time.sleep(0.02)


def hold_unless_gave_up(work: Work) -> None:
    if not work.plan.log.events("gave-up"):
        hold(work)


@dataclass(eq=False, repr=False)
class Release:
    """Let an earlier round's held jobs go."""

    log: Log

    def __call__(self, work: Work) -> None:
        self.log.release()


@dataclass(eq=False, repr=False)
class Linger:
    """Sleep, unless the check lets the round's jobs go."""

    seconds: float

    def __call__(self, work: Work) -> None:
        wait_until(work.plan.log.gate.exists, self.seconds)


@dataclass(eq=False, repr=False)
class AwaitChild:
    seconds: float

    def __call__(self, work: Work) -> None:
        wait_until(work.plan.log.children, self.seconds)


def deafen(work: Work) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


@dataclass(eq=False, repr=False)
class Shell:
    script: str

    def __call__(self, work: Work) -> None:
        log = work.plan.log
        work.extra = work.run(
            ["sh", "-c", self.script, "sh", str(log.children_file), str(log.gate)]
        )


def note_if_cancelled(work: Work) -> None:
    children = work.plan.log.children()
    if len(living(children)) < len(children):
        work.note("after-cancel")


@dataclass(eq=False, repr=False)
class Cost:
    """For every key, or by key."""

    cost: Any

    def __call__(self, work: Work) -> None:
        for key in work.costs:
            work.costs[key] = self.cost[key] if isinstance(self.cost, dict) else self.cost


@dataclass(eq=False, repr=False)
class Scale:
    """Give each key a cost that is this share of the heuristic's."""

    share: float

    def __call__(self, work: Work) -> None:
        work.costs = {key: self.share * cost for key, cost in work.defaults.items()}


def give_no_keys(work: Work) -> None:
    work.note("empty")
    work.costs = {}


def give_no_steps(work: Work) -> None:
    work.note("empty")
    work.steps = 0


# What is falsy, what a float32 rounds, and what a C string or a stripped line loses.
EDGE_ACTIONS = (0, 2**24 + 1, 0, 0)
EDGE_OBSERVATIONS = (b"", b" \r\n", b"\0\xff\0")


def give_edge_values(work: Work) -> None:
    work.actions, work.observations = list(EDGE_ACTIONS), EDGE_OBSERVATIONS


def length_of(item: str, most: int) -> int:
    return 1 + zlib.crc32(item.encode()) % most


@dataclass(eq=False, repr=False)
class Vary:
    """Give each item a length of its own."""

    most: int

    def __call__(self, work: Work) -> None:
        work.steps = length_of(work.item, self.most)


def bulk(size: int) -> bytes:
    """Every byte value, with a period that no buffer's size is a multiple of."""
    return (bytes([*range(256), 0]) * (size // 257 + 1))[:size]


@dataclass(eq=False, repr=False)
class Bulk:
    size: int

    def __call__(self, work: Work) -> None:
        work.extra = bulk(self.size)


def checksum(data: bytes) -> bytes:
    return b"%d bytes, CRC %08x" % (len(data), zlib.crc32(data))


def sum_policy(work: Work) -> None:
    work.extra = checksum(work.plan.ballast)


def print_much(work: Work) -> None:
    for descriptor in (1, 2):
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(b" " * 100_000 + b"\n")


def sum_output(work: Work) -> None:
    work.extra = checksum(work.extra)


def draw(work: Work) -> None:
    """From the global generators."""
    modules = ("random", "numpy.random")
    work.note("draw", **{name: importlib.import_module(name).random() for name in modules})


@dataclass(eq=False, repr=False)
class Valued:
    """Two steps, of 1 without stats, 2 with these, and 0 with any others."""

    stats: Mapping[str, Stat]

    def __call__(self, work: Work) -> None:
        given = work.stats or {}
        is_due = given.keys() == self.stats.keys() and all(
            math.isclose(got, expected, rel_tol=1e-5)
            for key in given
            for got, expected in zip(given[key], self.stats[key], strict=True)
        )
        work.steps, work.actions = 2, [2 if is_due else 0 if given else 1] * 2


@dataclass(eq=False, repr=False)
class Raise:
    kind: type[BaseException] = RuntimeError
    padding: int = 0

    def __call__(self, work: Work) -> NoReturn:
        work.note("fault")
        raise self.kind(COMPLAINT + " " * self.padding)


class Abort(BaseException):
    """Like asyncio's CancelledError, it passes `except Exception`."""


class FalsyError(Exception):
    """Like any exception that is also a collection, when that is empty."""

    def __len__(self) -> int:
        return 0


def fault(work: Work) -> None:
    """Say that the next step makes this job go wrong."""
    work.note("fault")


def exit_politely(work: Work) -> NoReturn:
    sys.exit(3)


@dataclass(eq=False, repr=False)
class Exit:
    status: int

    def __call__(self, work: Work) -> NoReturn:
        os._exit(self.status)


def die(work: Work) -> None:
    """Only once for each item, so that a retry succeeds."""
    if work.item not in work.plan.log.items("fault"):
        work.note("fault")
        os.kill(os.getpid(), signal.SIGKILL)


class UnpicklableError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.lock = threading.Lock()


class UnrebuildableError(Exception):
    """Like any exception that hands its base other arguments than it takes."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 1)
        # The package tblib, once any library turns it on, rebuilds exceptions without __init__.
        self.cost = UnrebuildableCost()


class UnpicklableCost(float):
    def __reduce__(self) -> NoReturn:
        raise TypeError(COMPLAINT)


class UnrebuildableCost(float):
    def __reduce__(self) -> tuple[Any, ...]:
        return float, (COMPLAINT,)


@dataclass(eq=False, repr=False)
class Wrap:
    kind: type[float]

    def __call__(self, work: Work) -> None:
        work.costs = {key: self.kind(cost) for key, cost in work.costs.items()}
