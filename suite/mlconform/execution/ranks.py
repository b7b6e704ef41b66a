"""Run a function on the ranks of one job, and watch them until all have ended or none goes on."""

import contextlib
import math
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from mlconform.checking.adapter_calls import IMPORT_SECONDS, restart_clock, while_importing
from mlconform.checking.exceptions import CheckEnded, ExitedCleanly, ExitedWithError, Raised
from mlconform.checking.ranks import Rank, Ranks
from mlconform.core.errors import ProtocolError, UsageError
from mlconform.execution import post_mortem, rendezvous
from mlconform.execution.cpu_use import cpu_seconds
from mlconform.execution.process import POLL_SECONDS, Ended, Process, with_news
from mlconform.execution.startup import Adapters

_IDLE_SHARE = 0.25
"""Of the time limit. Ranks that all sleep for so long are waiting for each other."""
_IDLE_CORES = 0.1
_GRACE_SECONDS = 2.0
"""For the others to notice that a rank has failed, and say where they were."""
_EXIT_SECONDS = 1.0
"""A script takes a while to exit, and frameworks rely on that to finish their last collective."""


class _Note(NamedTuple):
    content: object


class _Answer(NamedTuple):
    value: object
    error: Exception | None
    time: float


def run_ranks(
    start: Callable[[dict[str, str]], Process],
    count: int,
    function: Callable[..., object],
    arguments: Sequence[object],
    time_limit: float,
    outlive_a_failure: bool,
) -> Ranks:
    with rendezvous.rendezvous(count) as environments, contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contextlib.closing(start(each))) for each in environments]
        for process in processes:
            _await_import(process)
        for process, variables in zip(processes, environments, strict=True):
            process.begin(_as_rank, variables, function, arguments)
        return _Job(processes, time_limit).watch(math.inf if outlive_a_failure else _GRACE_SECONDS)


def _await_import(process: Process) -> None:
    try:
        with contextlib.nullcontext() if process.has_news(POLL_SECONDS) else while_importing():
            answer = post_mortem.next_message(process, IMPORT_SECONDS)
    except post_mortem.Lost as lost:
        answer = UsageError(lost.finding.message)
    if isinstance(answer, UsageError):
        raise ProtocolError(f"The target does not load in a fresh process. {answer}")


def _as_rank(
    adapters: Adapters,
    connection: Connection,
    variables: dict[str, str],
    function: Callable[..., object],
    arguments: Sequence[object],
) -> None:
    rendezvous.join(variables)
    value = None
    error: Exception | None = None
    try:
        value = function(
            adapters, int(variables["RANK"]), lambda note: connection.send(_Note(note)), *arguments
        )
    except (CheckEnded, ProtocolError) as ending:
        error = ending
    except Exception:  # The suite's own, since `call` wraps the target's.
        error = RuntimeError(traceback.format_exc())
    connection.send(_Answer(value, error, time.monotonic()))
    if error is None:
        time.sleep(_EXIT_SECONDS)
    os.killpg(0, signal.SIGKILL)  # Its workers too, which hold its sockets open.


class _Job:
    def __init__(self, processes: Sequence[Process], time_limit: float) -> None:
        self._ranks = [Rank(number) for number in range(len(processes))]
        self._running = dict(zip(processes, self._ranks, strict=True))
        self._time_limit = time_limit
        self._failures: list[tuple[float, int]] = []
        self._last_news = self._last_work = self._last_look = time.monotonic()
        self._cpu_seconds = 0.0

    def watch(self, grace: float) -> Ranks:
        stalled_for, give_up = None, math.inf
        while self._running and not stalled_for and time.monotonic() < give_up:
            for process in with_news(list(self._running), POLL_SECONDS):
                self._receive(process)
            restart_clock()
            if self._failures:
                give_up = min(give_up, time.monotonic() + grace)
            stalled_for = self._stalled_for()
        for process, rank in self._running.items():
            rank.stack = post_mortem.current_stack(process)
            restart_clock()
        first = self._ranks[min(self._failures)[1]] if self._failures else None
        return Ranks(self._ranks, first, stalled_for)

    def _receive(self, process: Process) -> None:
        rank, self._last_news = self._running[process], time.monotonic()
        try:
            message = process.receive(0)
        except Ended:
            report = post_mortem.crash(process).finding.message
            ending = ExitedCleanly if process.status() == 0 else ExitedWithError
            process.kill()
            # A death is the cause of the errors that its peers raise, and is noticed later.
            message = _Answer(None, ending(report), self._last_news - _GRACE_SECONDS)
        if isinstance(message, _Note):
            rank.notes.append(message.content)
            return
        del self._running[process]
        if message.error is None:
            rank.has_returned, rank.value = True, message.value
        elif isinstance(message.error, Raised | ExitedCleanly):
            rank.error = message.error
            self._failures.append((message.time, rank.number))
        else:
            raise message.error

    def _stalled_for(self) -> float | None:
        now = time.monotonic()
        if now - max(self._last_news, self._last_look) > 10 * POLL_SECONDS:
            used = [cpu_seconds(process.pid) for process in self._running]
            if abs(sum(used) - self._cpu_seconds) > _IDLE_CORES * (now - self._last_look):
                self._last_work = now
            self._last_look, self._cpu_seconds = now, sum(used)
        silent, idle = now - self._last_news, now - max(self._last_news, self._last_work)
        is_stalled = silent > self._time_limit or idle > _IDLE_SHARE * self._time_limit
        return silent if is_stalled and self._running else None
