"""The pool: its use, its end, and what it leaves behind."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlconform.checking import (
    NotApplicable,
    Processes,
    Raised,
    Stalled,
    Violation,
    call,
    case,
    refuses,
    require,
    requirement,
    wait_until,
)
from mlconform.contracts.collector.harness import resources
from mlconform.contracts.collector.harness.collectors import Collectors, Opened, numbered
from mlconform.contracts.collector.harness.event_log import Log, Process
from mlconform.contracts.collector.harness.interrupted_rounds import (
    Ending,
    cut_short,
    let_late_jobs_end,
    open_for,
)
from mlconform.contracts.collector.harness.job import Script
from mlconform.contracts.collector.harness.job_steps import (
    SLEEPER,
    Await,
    Bulk,
    Raise,
    Shell,
    bulk,
    deafen,
    die,
    hold,
)
from mlconform.contracts.collector.harness.second_process import await_round
from mlconform.contracts.collector.harness.watchers import releasing
from mlconform.contracts.collector.protocol import CollectorAdapter


@requirement("COL-28", case("at-once"))
def test_uses_every_worker(collectors: Collectors) -> None:
    log = collectors.open(3, workers=3).collect(rest=[Await("start", 3, collectors.patience)]).log

    for event in log.events("gave-up"):
        raise Violation(
            f"jobs running at once on 3 workers: got {event.facts['count']}, expected 3"
        )


@requirement("COL-28", case("stuck"))
def test_queues_nothing_behind_a_stuck_job(collectors: Collectors) -> None:
    log = collectors.open(12).collect([Await("end", 11, collectors.patience)]).log

    for event in log.events("gave-up"):
        raise Violation(
            f"jobs that the other worker did while one was stuck for {collectors.patience:g} s: "
            f"got {event.facts['count']}, expected all 11"
        )


@requirement(
    "COL-29",
    case("idle", is_stuck=False),
    case("stuck", needs=["deadline", "processes"], is_stuck=True),
    seconds=2,
)
def test_closes(collectors: Collectors, is_stuck: bool) -> None:
    if is_stuck:
        opened = open_for(collectors, "deadline")
        log = cut_short(collectors, opened, "deadline", [deafen, hold]).log
    else:
        opened = collectors.open(4)
        log = opened.collect(rest=[Await("start", 2, collectors.pause)]).log
    threads = {event.thread for event in log.events("start") if event.process.id == os.getpid()}
    workers = log.workers() | {each for each in threads if each.id != threading.get_native_id()}

    with releasing(log, collectors.overdue):
        opened.close()

    if is_stuck and log.gate.exists():
        raise Violation(
            "close() waited for stuck jobs, until the suite released them after "
            f"{collectors.overdue:g} s"
        )
    assert_ended(collectors, workers)


def assert_ended(collectors: Collectors, workers: set[Process]) -> None:
    if left := collectors.survivors(workers):
        raise Violation(
            f"workers still running {collectors.overdue:g} s after close(): got {len(left)} of "
            f"{len(workers)}, expected none"
        )


@requirement("COL-29", case("replaced", needs=["deadline", "processes"]), seconds=3)
def test_closes_the_workers_that_it_started_later(collectors: Collectors) -> None:
    opened = open_for(collectors, "deadline")
    cut_short(collectors, opened, "deadline", [hold]).log.release()
    opened.until(lambda later: len(later.log.workers()) > 1, [Await("start", 2, collectors.pause)])

    opened.close()

    assert_ended(collectors, opened.workers())


@requirement("COL-29", case("unread", needs=["processes"]), seconds=3)
def test_closes_with_results_unread(collectors: Collectors) -> None:
    """Each late result is more than a pipe holds, so its worker cannot end by itself."""
    ending: Ending = "deadline" if collectors.has("deadline") else "failure"
    opened = open_for(collectors, ending)
    log = cut_short(collectors, opened, ending, [hold, Bulk(1 << 20)]).log
    let_late_jobs_end(collectors, log)

    opened.close()

    assert_ended(collectors, opened.workers())


@requirement("COL-29", case("one-dead", needs=["processes"]))
def test_closes_the_others_after_a_death(collectors: Collectors) -> None:
    """It may raise. The oldest worker dies, since a loop over the workers comes to it first."""
    opened = collectors.open(2).warm_up()
    call(time.sleep, collectors.pause)  # for the round's own clean-up
    victim = min(opened.workers(), key=lambda worker: (worker.born, worker.id))
    victim.kill()
    call(wait_until, victim.has_ended_fully, collectors.overdue)
    call(time.sleep, collectors.pause)

    refuses(opened.close)

    assert_ended(collectors, opened.workers())


@requirement("COL-30", case("twice"))
def test_closes_twice(collectors: Collectors) -> None:
    """An exception from either call is the failure."""
    opened = collectors.open(2, workers=1)
    opened.collect()
    opened.close()

    opened.close()


@requirement("COL-30", case("collect"))
def test_refuses_to_collect_when_closed(collectors: Collectors) -> None:
    opened = collectors.open(2, workers=1)
    opened.collect()
    opened.close()

    if not (collected := opened.attempt()).error:
        raise Violation(f"collect() after close() raised no error: {collected}")


def run_until_killed(
    adapter: CollectorAdapter, folder: Path, time_limit: float, script: Script
) -> None:
    opened = Collectors(adapter, time_limit, folder).open(2)
    opened.collect(rest=[Await("start", 2, time_limit / 8), *script])
    (folder / "collected").touch()
    threading.Event().wait()


@requirement(
    "COL-31",
    case("idle", script=[]),
    case("busy", script=[hold]),
    case("child", needs=["cancel"], script=[Shell(SLEEPER)]),
)
def test_leaves_no_orphan(collectors: Collectors, processes: Processes, script: Script) -> None:
    folder = collectors.folder()

    def is_ready(log: Log) -> object:
        return log.events("held") or log.children() or (folder / "collected").exists()

    with processes.open() as parent, contextlib.ExitStack() as cleanup:
        parent.start(run_until_killed, folder, collectors.time_limit, script)
        log = await_round(parent, folder, is_ready)
        cleanup.callback(log.release)
        for worker in (workers := log.workers()):
            cleanup.callback(worker.kill)
        require(workers, "a job runs in a worker process, but none did")

        os.kill(parent.pid, signal.SIGKILL)

        if left := collectors.survivors([*workers, *log.children()]):
            raise Violation(
                f"still running {collectors.overdue:g} s after the parent got SIGKILL: got "
                f"{len(workers.intersection(left))} of {len(workers)} workers and "
                f"{len(set(left) - workers)} of {len(log.children())} children, expected none"
            )


@requirement(
    "COL-32",
    case("healthy", settings={}, first=[], rest=[Shell("echo")]),
    case("failing", settings={}, first=[[Raise()]], rest=[]),
    case(
        "cancelled",
        needs=["cancel", "quorum"],
        settings={"thresholds": [(0.5, 0.0)]},
        first=[[Await("start", 2, 0.5)]],
        rest=[Shell(SLEEPER)],
    ),
)
def test_accumulates_nothing(
    collectors: Collectors, settings: dict[str, Any], first: list[Script], rest: Script
) -> None:
    older = resources.temporary_entries()
    opened = collectors.open(2, **settings)

    assert_no_leak(
        collectors,
        lambda: opened.attempt(*first, rest=rest, release_after=collectors.overdue),
        lambda: resources.Holdings(older),
    )


@requirement("COL-32", case("dying", needs=["processes"]), seconds=2)
def test_keeps_nothing_of_dead_workers(collectors: Collectors) -> None:
    older = resources.temporary_entries()
    opened = collectors.open(2, workers=collectors.fewest_workers)
    opened.gives_up_after = collectors.time_limit / 4

    try:
        assert_no_leak(collectors, lambda: opened.attempt([die]), lambda: resources.Holdings(older))
    except Stalled:
        raise NotApplicable("A round in which a worker dies is too slow to be repeated.") from None


@requirement("COL-32", case("memory"))
def test_keeps_no_old_rounds_in_memory(collectors: Collectors) -> None:
    opened, size = collectors.open(1, workers=collectors.fewest_workers), 2 * resources.MEMORY_UNIT

    assert_no_leak(
        collectors, lambda: opened.attempt(rest=[Bulk(size)], ballast=bulk(size)), resources.Memory
    )


def assert_no_leak(
    collectors: Collectors,
    run_round: Callable[[], object],
    measure: Callable[[], resources.Counts],
) -> None:
    def growth_over(rounds: int) -> dict[str, int]:
        """The growth of each resource that grew by at least one per round."""
        before = measure()
        for _ in range(rounds):
            run_round()

        def grown() -> dict[str, int]:
            more = measure().beyond(before)
            return {name: count for name, count in more.items() if count >= rounds}

        until = time.monotonic() + collectors.pause
        while (more := grown()) and time.monotonic() < until:
            time.sleep(0.1)
        return more

    run_round()
    # A pool or a cache may grow for a while. A leak grows in each of these.
    leaking = None
    for rounds in (3, 6, 12):
        grown = growth_over(rounds)
        if not (leaking := grown.keys() & (grown if leaking is None else leaking)):
            return
    more = ", ".join(f"{grown[name]} more {name}" for name in sorted(leaking or ()))
    raise Violation(
        f"after 12 more rounds: got {more}, and that number had also grown in the 9 rounds before"
    )


def assert_only_its_own(collectors: Collectors, opened: Opened, key: str, when: str) -> None:
    if (collected := opened.attempt()).error:
        raise Violation(f"{when}, {collected}")
    collected.assert_fresh(f"This was {when}.")
    keys = {each.key for each in collected.trajectories}
    keys.update(*opened.stats().values() if collectors.has("stats") else ())
    keys.update(*opened.best().values() if collectors.has("best") else ())
    if keys != {key} or len(collected.trajectories) != collected.size:
        raise Violation(
            f"{when}, {collected}. The keys of its results and records: got {sorted(keys)}, "
            f"expected only {key!r}"
        )


@requirement("COL-44")
def test_is_independent_of_another_collector(collectors: Collectors) -> None:
    """Their items have the same names, and other keys."""
    workers = collectors.fewest_workers
    training = collectors.open(numbered(3, training=100.0), workers=workers)
    training.collect()
    try:
        evaluation = collectors.open(numbered(3, evaluation=100.0), workers=workers)
    except Raised:
        raise NotApplicable("The framework refuses a second collector.") from None

    assert_only_its_own(collectors, evaluation, "evaluation", "in a second collector")
    assert_only_its_own(collectors, training, "training", "after a second collector's round")
    training.make_room()
    assert_only_its_own(collectors, evaluation, "evaluation", "after the other one was closed")
