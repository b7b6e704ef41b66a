"""A worker process that dies, and a training process that does. Each case has its own process."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from mlconform.checking import (
    NotApplicable,
    Processes,
    ProtocolError,
    Raised,
    Violation,
    call,
    case,
    refuses,
    require,
    requirement,
    wait_until,
)
from mlconform.contracts.pipeline.harness.bad_rows import (
    AtRow,
    Event,
    Grave,
    InTransit,
    OnArrival,
    is_alive,
)
from mlconform.contracts.pipeline.harness.delivered_items import Item, assert_each_once, rows_of
from mlconform.contracts.pipeline.harness.pipelines import Built, Pipelines
from mlconform.contracts.pipeline.harness.probes import NamesItsProcess, unchanged
from mlconform.contracts.pipeline.harness.sources import MARK, WIDER, Numbered
from mlconform.contracts.pipeline.protocol import PipelineAdapter
from mlconform.contracts.pipeline.recipe import Map

Death = Callable[[Pipelines, Grave], tuple[list[Item], int]]
"""Runs an epoch in which a worker dies. Gives its items, and the number of rows that were due."""


def build(
    pipelines: Pipelines,
    rows: int,
    *,
    width: int = 3,
    source: Event | None = None,
    operation: Event = unchanged,
) -> Built:
    stage = Map((NamesItsProcess(operation),), ("row", "data", "mark"), workers=2)
    return pipelines.build(Numbered(rows, (MARK,), width, on_read=source).table(), stage)


def workers_of(items: list[Item]) -> list[int]:
    workers = {int(process) for item in items for process in item["mark"]}
    if os.getpid() in workers or min(workers, default=0) <= 0:
        raise ProtocolError(
            "It declares 'processes', but a map on 2 workers ran in no other process. "
            "Take that capability out, or make the adapter ask for processes."
        )
    return sorted(workers)


def while_busy(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    built = build(pipelines, 2000, operation=AtRow(20, grave.kill_this_worker))
    return built.iterate().epoch(), 2000


def by_exiting(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    return build(pipelines, 60, operation=AtRow(20, grave.exit_this_worker)).iterate().epoch(), 60


def while_starting(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    return build(pipelines, 60, operation=OnArrival(grave.kill_this_worker)).iterate().epoch(), 60


def while_receiving(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    built = build(pipelines, 60, source=InTransit(20, arriving=grave.kill_this_worker))
    return built.iterate().epoch(), 60


def while_sending(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    built = build(pipelines, 60, operation=InTransit(20, sending=grave.kill_this_worker))
    return built.iterate().epoch(), 60


def while_idle(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    iteration = build(pipelines, 2000).iterate()
    items = iteration.take(1)
    time.sleep(0.2)  # Until the buffers are full.
    grave.kill(*workers_of(items))
    return iteration.epoch(into=items), 2000


def with_a_row_half_sent(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    iteration = build(pipelines, 60, width=WIDER).iterate()
    items = iteration.take(8)
    time.sleep(0.2)
    # All of them, since any one may be writing, or may hold a lock that they share.
    grave.kill(*filter(is_alive, workers_of(items)))
    return iteration.epoch(into=items), 60


def between_epochs(pipelines: Pipelines, grave: Grave) -> tuple[list[Item], int]:
    epochs = build(pipelines, 60).epochs(2)
    workers = workers_of(items := next(epochs))
    time.sleep(0.2)  # Workers that end with the epoch have then gone.
    if not (left := [each.pid for each in psutil.Process().children(True) if each.pid in workers]):
        return items, 60
    grave.kill(*left)
    return next(epochs), 60


def train(adapter: PipelineAdapter, time_limit: float, file: Path, death: Death) -> None:
    grave = Grave(file)
    with Pipelines(adapter, time_limit) as pipelines:

        def epoch() -> tuple[list[Item], int]:
            try:
                return death(pipelines, grave)
            finally:
                # A broken pipe may end the epoch before the signal comes.
                refuses(lambda: call(wait_until, grave.is_quiet, pipelines.patience))

        try:
            # All in one call, since a handler of SIGCHLD may raise between two reads.
            items, rows = call(epoch)
        except Raised:
            if not file.exists():
                workers_of(build(pipelines, 4).iterate().take(1))
            return
    if not file.exists():
        workers_of(items)
    when = "after a worker had died, with no error"
    assert_each_once(got=rows_of(items), expected=range(rows), when=when)


def ending_of(
    pipelines: Pipelines, processes: Processes, death: Death, always: bool
) -> Raised | None:
    """How the training process ended, if the worker's death took it along."""
    file = pipelines.folder() / "dead"
    with processes.open() as training:
        training.start(train, pipelines.time_limit, file, death)
        try:
            training.result()
        except Raised as error:
            if not file.exists():
                raise
            return error
    if not file.exists() and not always:
        raise NotApplicable("Its workers never come to this point, so none was killed there.")
    require(file.exists(), "a worker process dies, but none mapped the row that ends it")
    return None


@requirement(
    "PIPE-13",
    case("busy", death=while_busy, always=True),
    case("idle", death=while_idle, always=True),
    case("exit", death=by_exiting, always=True),
    case("half-sent", death=with_a_row_half_sent, always=False),
    case("starting", death=while_starting, always=False),
    case("receiving", death=while_receiving, always=False),
    case("sending", death=while_sending, always=False),
    case("between-epochs", death=between_epochs, always=False),
    seconds=2,
)
def test_survives_a_dead_worker(
    pipelines: Pipelines, processes: Processes, death: Death, always: bool
) -> None:
    ending_of(pipelines, processes, death, always)


@requirement("PIPE-38")
def test_a_dead_worker_spares_the_training_process(
    pipelines: Pipelines, processes: Processes
) -> None:
    if ending := ending_of(pipelines, processes, while_busy, always=True):
        raise Violation(
            "the training process after a worker was killed: got its end, expected an exception "
            f"that it can catch. {ending}"
        )


def train_until_killed(adapter: PipelineAdapter, time_limit: float, file: Path) -> None:
    with Pipelines(adapter, time_limit) as pipelines:
        workers = workers_of(build(pipelines, 2000).iterate().take(8))
        file.write_text(" ".join(map(str, workers)) + "\n")
        threading.Event().wait()


@requirement("PIPE-39", seconds=5)
def test_leaves_no_orphan(pipelines: Pipelines, processes: Processes) -> None:
    file = pipelines.empty_file()
    with processes.open() as training:
        training.start(train_until_killed, pipelines.time_limit, file)
        while not file.read_text().endswith("\n"):
            if training.has_ended(0.01):
                training.result()
        workers = [int(pid) for pid in file.read_text().split()]

        os.kill(training.pid, signal.SIGKILL)

        wait_until(lambda: not any(map(is_alive, workers)), pipelines.overdue)
        left = list(filter(is_alive, workers))
        for worker in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
    if left:
        raise Violation(
            f"workers still running {pipelines.overdue} s after the training process got SIGKILL: "
            f"got {len(left)} of {len(workers)}, expected none"
        )
