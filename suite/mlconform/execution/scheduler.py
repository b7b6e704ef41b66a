"""Decide when each case runs.

A case counts against the number of workers only while it computes. That is measured, because the
same check sits out a deadline on one target and starts TensorFlow on another.
"""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from mlconform.core.checks import find_case
from mlconform.core.errors import UsageError
from mlconform.core.outcome import CaseKey, CaseRun, Finding, Outcome
from mlconform.core.plan import PlannedCase
from mlconform.execution.cpu_use import CpuMeter
from mlconform.execution.loaded_target import LoadedTarget
from mlconform.execution.pool import Pool
from mlconform.execution.post_mortem import Lost
from mlconform.execution.runners import Runner

_MEASURE_SECONDS = 0.2
_CASES_PER_WORKER = 4
"""At most, with those that wait. Each holds memory, and all may wake at once."""
_SILENT_SHARE = 0.25
"""Of the time limit. A case that spins for longer without an answer gives up its worker."""


@dataclass(eq=False)
class _Batch:
    """Cases that one runner takes one after the other."""

    component: str
    cases: deque[PlannedCase] = field(default_factory=deque)
    seconds: float = 0
    is_known_to_fail: bool = False
    current: CaseKey | None = None
    runner: Runner | None = None
    is_waiting: bool = False


class Scheduler:
    def __init__(self, pool: Pool, workers: int, timeout: float) -> None:
        self.most_cases = _CASES_PER_WORKER * workers
        self._pool = pool
        self._workers = workers
        self._timeout = timeout
        self._futures: dict[CaseKey, Future[CaseRun]] = {}
        self._queued: list[_Batch] = []
        self._running: list[_Batch] = []
        self._changed = threading.Condition()
        self._is_stopped = False

    def queue(self, cases: Iterable[PlannedCase]) -> dict[CaseKey, Future[CaseRun]]:
        """Run these in the background, the longest first."""
        batches: dict[object, _Batch] = {}
        with self._changed:
            for case in cases:
                check, _ = find_case(case.key)
                shared = (case.component, case.key.device, check.shares)
                batch = batches.setdefault(
                    shared if check.shares else case.key, _Batch(case.component)
                )
                batch.cases.append(case)
                batch.seconds += check.seconds
                batch.is_known_to_fail |= case.known is not None
                self._futures[case.key] = Future()
            # A failure is often a hang or a stall, which takes longer than any pass.
            self._queued = sorted(
                batches.values(), key=lambda b: (not b.is_known_to_fail, -b.seconds)
            )
        self._pool.in_background(self._dispatch)
        return dict(self._futures)

    def result(self, case: PlannedCase) -> CaseRun:
        """Start the case now, unless it has started, and wait for it."""
        with self._changed:
            if case.key not in self._futures:
                self._futures[case.key] = Future()
                self._start(_Batch(case.component, deque([case])))
            for batch in [batch for batch in self._queued if case in batch.cases]:
                self._queued.remove(batch)
                self._start(batch)
        try:
            return self._futures[case.key].result()
        except BaseException:  # An outer time limit has stopped the wait.
            for batch in list(self._running):
                if batch.current == case.key and (runner := batch.runner):
                    runner.interrupt()
            raise

    def stop(self) -> None:
        """A case that is still running gets no result."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def _dispatch(self) -> None:
        meter, next_measure = CpuMeter(), 0.0
        with self._changed:
            try:
                while self._queued and not self._is_stopped:
                    if time.monotonic() >= next_measure:
                        self._measure(meter)
                        next_measure = time.monotonic() + _MEASURE_SECONDS
                    while self._queued and self._has_room():
                        self._queued.remove(batch := self._choose())
                        self._start(batch)
                    self._changed.wait(_MEASURE_SECONDS)
            except Exception as error:  # Whoever waits for a result must not wait for ever.
                for case in (case for batch in self._queued for case in batch.cases):
                    self._futures[case.key].set_exception(error)
                self._queued.clear()

    def _measure(self, meter: CpuMeter) -> None:
        runners = {batch: runner for batch in self._running if (runner := batch.runner)}
        idle = meter.idle_since_last_time([runner.session for runner in runners.values()])
        for batch, runner in runners.items():
            silence = time.monotonic() - runner.last_heard
            batch.is_waiting = runner.session in idle or silence > _SILENT_SHARE * self._timeout

    def _has_room(self) -> bool:
        if self._pool.keeps_one_runner:
            return not self._running
        computing = sum(not batch.is_waiting for batch in self._running)
        return computing < self._workers and len(self._running) < self.most_cases

    def _choose(self) -> _Batch:
        """The first of the contract with the most work left for each of its runners."""
        left: dict[str, float] = defaultdict(float)
        for batch in self._queued:
            left[batch.component] += batch.seconds
        running = Counter(batch.component for batch in self._running)
        # A new runner would have to repeat the imports and exports that an idle one has done.
        component = max(
            left, key=lambda c: (self._pool.has_idle_runner(c), left[c] / (running[c] + 1))
        )
        return next(batch for batch in self._queued if batch.component == component)

    def _start(self, batch: _Batch) -> None:
        self._running.append(batch)
        self._pool.in_background(lambda: self._work(batch))

    def _work(self, batch: _Batch) -> None:
        try:
            while batch.cases and not self._is_stopped:
                case = batch.cases[0]
                result = self._run(batch, case)
                batch.cases.popleft()
                if not self._is_stopped:
                    self._futures[case.key].set_result(result)
        except Exception as error:
            for case in batch.cases:
                self._futures[case.key].set_exception(error)
        finally:
            with self._changed:
                self._running.remove(batch)
                self._changed.notify()
                is_last = self._queued and all(b.component != batch.component for b in self._queued)
            if is_last:
                self._pool.end_idle_runners(batch.component)

    def _run(self, batch: _Batch, case: PlannedCase) -> CaseRun:
        try:
            runner = batch.runner = batch.runner or self._pool.take(batch.component)
        except UsageError as error:
            return CaseRun(Finding(Outcome.ERROR, str(error)), "", 0)
        batch.current, started = case.key, time.monotonic()
        try:
            finding = runner.ask(LoadedTarget.run, case)
        except Lost as lost:
            finding = lost.finding
        batch.current, batch.is_waiting = None, False
        result = CaseRun(finding, runner.take_output(), time.monotonic() - started)
        # Before the result is known, so that the case which is asked for next finds the runner.
        if runner.is_retired or len(batch.cases) == 1:
            batch.runner = None
            self._pool.give_back(batch.component, runner)
        return result
