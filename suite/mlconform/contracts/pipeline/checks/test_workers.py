"""Background workers: the order of their rows, prefetching and clean-up."""

import contextlib
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from mlconform.checking import (
    NotApplicable,
    Vacuous,
    Violation,
    call,
    case,
    require,
    requirement,
    wait_until,
)
from mlconform.contracts.pipeline.harness.pipelines import Pipelines
from mlconform.contracts.pipeline.harness.probes import Straggler, on_workers, unchanged
from mlconform.contracts.pipeline.harness.sources import MARK, WIDE, WIDER, Numbered, Watched, table
from mlconform.contracts.pipeline.recipe import Batch, Map, Stream


@requirement(
    "PIPE-06",
    case("rows", streamed=False, width=3, batch=[]),
    case("batches", needs=["batch"], streamed=False, width=3, batch=[Batch(7)]),
    case("stream", needs=["stream"], streamed=True, width=3, batch=[]),
    case("large", streamed=False, width=WIDE, batch=[]),
)
def test_keeps_the_order(
    pipelines: Pipelines, streamed: bool, width: int, batch: list[Batch]
) -> None:
    def row_0_is_overtaken(rows: int, patience: float) -> bool:
        straggler = Map((Straggler(pipelines.folder() / "done", patience),), ("row", "mark"), 2)
        source = Numbered(rows, (MARK,), width).source(streamed)
        with pipelines.build(source, straggler, *batch) as built:
            items = built.iterate().epoch()
            built.assert_epoch(items, rows, when="on 2 workers, of which one is slow")
        return bool(items[0]["mark"][0] == 1)

    # The second attempt is for workers that take rows by the thousand, or start slowly.
    attempts = (300, pipelines.patience / 2), (4500, pipelines.time_limit / 4)
    if any(row_0_is_overtaken(*attempt) for attempt in attempts):
        return
    if streamed:
        raise NotApplicable("It maps the rows of a stream one at a time, and keeps their order.")
    raise Vacuous(
        "PIPE-06 needs two rows to be mapped at once, but your pipeline mapped no other row of "
        "this table while row 0 was held up. Check that the adapter passes on `Map.workers`. If "
        "the framework cannot map in parallel, do not declare `parallel`."
    )


@requirement("PIPE-11", case("plain", workers=1), case("workers", needs=["parallel"], workers=2))
def test_reads_a_bounded_distance_ahead(pipelines: Pipelines, workers: int) -> None:
    limit = 5 + pipelines.conventions.read_ahead
    # Endless as far as a bounded reader can tell. An unbounded one comes back, and is not hung.
    watched = Watched(Numbered(2 * limit), pipelines.empty_file())
    source = Stream(watched.rows.columns, watched.generate)
    iteration = pipelines.build(source, *on_workers(workers)).iterate()
    iteration.take(5)

    earlier = 0
    while earlier < (read := watched.rows_read()) <= limit:
        earlier = read
        # No event says that it has stopped. A wait that is too short can only let it pass.
        call(time.sleep, 0.3)

    require(
        read >= 5,
        "the pipeline calls the stream's rows(), but it delivered more rows than it read from "
        "there",
    )
    if read > limit:
        raise Violation(
            f"rows read from the source after 5 were delivered: got {read}, expected at most "
            f"{limit} (conventions.read_ahead is {pipelines.conventions.read_ahead})"
        )


def running() -> set[object]:
    """The IDs of this process's threads and descendants."""
    me = psutil.Process()
    found: set[object] = {thread.id for thread in me.threads()}
    for child in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                found.add(child.pid)
    return found


def running_or_open() -> set[object]:
    found = running()
    for descriptor in (int(path.name) for path in Path("/dev/fd").iterdir()):
        with contextlib.suppress(OSError):
            found.add((descriptor, os.fstat(descriptor).st_ino))
    return found


def assert_no_leak(
    pipelines: Pipelines, use: Callable[[], None], held: Callable[[], set[object]], what: str
) -> None:
    def left_behind(uses: int) -> list[set[object]]:
        """By each use, once a later one has ended: a pipeline may keep what its newest made."""
        made = []
        for _ in range(uses + 1):
            before = held()
            use()
            gc.collect()
            made.append(held() - before)
        wait_until(lambda: not all(each & held() for each in made[:-1]), pipelines.patience)
        return [each & held() for each in made[:-1]]

    # A shared pool may stay, and may grow for a while. A leak grows with every use.
    if all(left_behind(2)) and all(leaks := left_behind(5)):
        raise Violation(
            f"{what}, {pipelines.patience} s later: got {list(map(len, leaks))}, expected none"
        )


@requirement("PIPE-12", case("closed"), seconds=3)
def test_closing_ends_the_workers(pipelines: Pipelines) -> None:
    built = pipelines.build(table(100_000), *on_workers(2))

    def use() -> None:
        iteration = built.iterate()
        iteration.take(3)
        iteration.close()

    what = "threads and processes left by each of 5 iterators that were closed mid-epoch"
    assert_no_leak(pipelines, use, running, what)


@requirement("PIPE-12", case("dropped"), seconds=3)
def test_dropping_ends_the_workers(pipelines: Pipelines) -> None:
    def use() -> None:
        built = pipelines.build(table(100_000), *on_workers(2))
        iteration = built.iterate()
        iteration.take(3)
        iteration.drop()
        built.drop()

    what = "threads and processes left by each of 5 pipelines that were dropped mid-epoch"
    assert_no_leak(pipelines, use, running, what)


@requirement("PIPE-12", case("epochs"))
def test_epochs_leave_nothing_behind(pipelines: Pipelines) -> None:
    built = pipelines.build(table(6), *on_workers(2))
    shared = built.iterate(10) if pipelines.has("epochs") else None

    def use() -> None:
        iteration = shared or built.iterate()
        iteration.epoch()
        if not shared:
            iteration.close()
            iteration.drop()

    what = "threads, processes and open files left by each of 5 finished epochs"
    assert_no_leak(pipelines, use, running_or_open, what)


@requirement("PIPE-12", case("large-rows"))
def test_closes_while_workers_wait_to_send(pipelines: Pipelines) -> None:
    source = Numbered(60, width=WIDER).table()
    iteration = pipelines.build(source, Map((unchanged,), ("row", "data"), 2)).iterate()
    iteration.take(1)
    time.sleep(0.2)  # Until the pipes are full.
    iteration.close()
