"""The checks' side of the boundary: open collectors, run rounds, and clean up after them."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import wait
from pathlib import Path
from typing import Any, Self, TypeVar

from mlconform.checking import (
    CheckContext,
    Harness,
    NotApplicable,
    ProtocolError,
    Raised,
    Violation,
    arrange,
    call,
    giving_up_after,
    in_thread,
    refuses,
    require_methods,
    restart_clock,
    retire_process,
    wait_until,
)
from mlconform.contracts.collector.harness import round_results
from mlconform.contracts.collector.harness.event_log import Log, Process, living
from mlconform.contracts.collector.harness.job import DEFAULT_COST, Plan, Script, item_bytes, job
from mlconform.contracts.collector.harness.job_steps import Abort, Await
from mlconform.contracts.collector.harness.round_results import Collected, Delivery
from mlconform.contracts.collector.harness.traps import Effect, Trap, TrappedJob
from mlconform.contracts.collector.harness.watchers import (
    importing_until,
    releasing,
)
from mlconform.contracts.collector.protocol import (
    Best,
    Collector,
    CollectorAdapter,
    Config,
    Corpus,
    Stat,
)
from mlconform_fixtures.corpora import write_corpus

_Value = TypeVar("_Value")

Items = Mapping[str, Mapping[str, float]]
"""The heuristic's cost, by item and key."""


def numbered(count: int, **defaults: float) -> Items:
    return {f"item-{number:03}": defaults or {"main": DEFAULT_COST} for number in range(count)}


class Collectors(Harness[CollectorAdapter]):
    """Each check opens its own, so that no verdict depends on the checks before it."""

    def __init__(
        self, adapter: CollectorAdapter, time_limit: float, parent: Path | None = None
    ) -> None:
        super().__init__(adapter, parent)
        self.time_limit = time_limit
        self.patience = time_limit / 8
        """Seconds to wait for an event that takes milliseconds unless the target is faulty."""
        self.soon = max(math.ceil(time_limit / 60), 2)
        """A deadline or a timeout, kept short because even a correct target waits for it."""
        self.pause = adapter.conventions.grace + 0.5
        """Long enough for the target to act, if it is going to."""
        self.overdue = adapter.conventions.grace + self.patience
        """How late the target may be on a busy machine."""
        self.fewest_workers = 2 if adapter.conventions.inline_when_alone else 1
        """With which jobs run outside the calling thread."""
        self.round_numbers = itertools.count(1)
        self._context: CheckContext | None = None

    @classmethod
    def for_check(cls, context: CheckContext) -> Self:
        collectors = cls(context.adapter, context.time_limit)
        collectors._context = context
        return collectors

    def once(self, observe: Callable[..., _Value], *arguments: Hashable) -> _Value:
        """`observe(self, *arguments)`, for cases that `shares` one run. Its logs do not last."""
        assert self._context
        return self._context.cache.get(
            (observe, *arguments), lambda: contextlib.nullcontext(observe(self, *arguments))
        )

    def trap(self, effect: Effect) -> Trap:
        trap = Trap(Log(self.folder()), effect)
        self.callback(trap.disarm)
        return trap

    def if_capable(self, capability: str, value: float) -> float | None:
        return value if self.has(capability) else None

    def require_apart(self, workers: int) -> None:
        """For a check that kills a worker, or has the target interrupt one."""
        if workers == 1 and self.adapter.conventions.inline_when_alone:
            raise NotApplicable(
                "With one worker, jobs run in the calling process, so there is no worker to kill."
            )

    def open(
        self, items: int | Items, *, trap: Trap | None = None, padding: int = 0, **settings: Any
    ) -> "Opened":
        """With `trap`, that is in the job. Each item is longer by `padding` bytes."""
        items = numbered(items) if isinstance(items, int) else items
        # Of different sizes, by which a sampler may sort them.
        modules = {
            name: item_bytes(name, items[name], at) for at, name in enumerate(items, padding)
        }
        corpus = Corpus(write_corpus(self.folder(), modules), tuple(items))
        settings = {"workers": 2, "round_size": len(items)} | settings
        config = Config(**settings)
        if config.deadline or config.job_timeout:
            self.require_apart(config.workers)
        # Once a worker has met the trap, a wait for it must not pass for an import.
        with importing_until(lambda: trap and trap.has_acted):
            collector = call(self.adapter.open, TrappedJob(trap) if trap else job, corpus, config)
        if not isinstance(collector, Collector):
            raise ProtocolError(f"open() returned {collector!r:.80}. Return a Collector.")
        opened = Opened(self, collector, corpus, config)
        self.callback(opened.discard)
        require_methods(collector, self.adapter.capabilities)
        return opened

    def survivors(self, processes: Iterable[Process]) -> list[Process]:
        """The processes that are still alive after they have been given time to end."""
        processes = list(processes)
        call(wait_until, lambda: not living(processes), self.overdue)
        return living(processes)


class Opened:
    def __init__(
        self, harness: Collectors, collector: Collector, corpus: Corpus, config: Config
    ) -> None:
        self.collector = collector
        self.corpus = corpus
        self.config = config
        self.logs: list[Log] = []
        self.gives_up_after: float | None = None
        """Seconds after which a round raises `Stalled`."""
        self._harness = harness
        self._is_closed = False

    def plan(self, *first: Script, rest: Script = (), ballast: bytes = b"") -> Plan:
        """Of a round, in which `first` are the scripts of the jobs that start first."""
        self.logs.append(log := Log(self._harness.folder()))
        return Plan(log, next(self._harness.round_numbers), first, rest, ballast)

    def run(
        self, plan: Plan, policy: bytes | None = None, *, release_after: float | None = None
    ) -> Collected:
        """A round that may raise."""
        log, native, error, started = plan.log, None, None, time.monotonic()
        with releasing(log, release_after), giving_up_after(self.gives_up_after, "collect()"):
            try:
                native = call(self.collector.collect, policy or plan.policy())
            except Raised as raised:
                error = raised
            except Abort as abort:
                error = Raised(f"collect() raised: {abort!r}")
        seconds, was_released = time.monotonic() - started, log.gate.exists()
        given = Delivery([], [], None)
        if not error:
            given = self.read(native, allows_empty=bool(log.events("empty")))
        size = min(self.config.round_size, len(self.corpus.names))
        return Collected(plan.number, size, log, seconds, was_released, error, native, *given)

    def attempt(self, *first: Script, release_after: float | None = None, **plan: Any) -> Collected:
        return self.run(self.plan(*first, **plan), release_after=release_after)

    def collect(self, *first: Script, **plan: Any) -> Collected:
        """A round that has no reason to raise."""
        return self.attempt(*first, **plan).unless_raised()

    def read(self, native: object, *, allows_empty: bool = False) -> Delivery:
        given = arrange(self.collector.read, native)
        has_monitor = self._harness.has("monitor")
        return round_results.copied(given, has_monitor=has_monitor, allows_empty=allows_empty)

    def until(self, is_good: Callable[[Collected], object], rest: Script = ()) -> Collected:
        """Repeat a round, since a short deadline may pass while new workers are starting."""
        until = time.monotonic() + self._harness.overdue
        while not is_good(last := self.attempt(rest=rest)) and time.monotonic() < until:
            time.sleep(0.1)
        return last

    def warm_up(self) -> Self:
        """Each worker's first job may pay for an import, which a short deadline has no room for."""
        together = [Await("start", self.config.workers, self._harness.pause / 2)]
        self.until(lambda collected: collected.is_whole, together)
        return self

    def assert_works(self, when: str, rest: Script = ()) -> None:
        if not (last := self.until(lambda collected: collected.is_whole, rest)).is_whole:
            raise Violation(f"with healthy jobs {when}, {last}")

    def assert_works_or_raises(self, when: str, rest: Script = ()) -> None:
        last = self.until(lambda collected: collected.error or collected.is_whole, rest)
        if not last.is_whole and not last.error:
            raise Violation(f"long {when}, and with no job that fails, {last}")

    def workers(self) -> set[Process]:
        return {worker for log in self.logs for worker in log.workers()}

    def stats(self) -> dict[str, dict[str, Stat]]:
        return round_results.copied_stats(call(self.collector.stats))

    def best(self) -> dict[str, dict[str, Best]]:
        return round_results.copied_best(call(self.collector.best))

    def close(self) -> None:
        self._is_closed = True
        call(self.collector.close)

    def make_room(self) -> None:
        """Close it before the check opens another. Closing has requirements of its own."""
        refuses(self.close)

    def discard(self) -> None:
        """Leave nothing behind. A close that hangs, on its thread, must not change the outcome."""
        for log in self.logs:
            log.release()
        if not self._is_closed:
            self._is_closed = True
            wait([in_thread(self.collector.close)], self._harness.overdue)
            restart_clock()
        for worker in living(self.workers()) if self._harness.has("processes") else ():
            if worker.id != os.getpid():
                worker.kill()
                # The framework may keep its workers for the next collector.
                retire_process()
