"""Workers that die, at each moment of their lives."""

import os
import signal
import time
from pathlib import Path
from typing import Any

from mlconform.checking import (
    NotApplicable,
    Processes,
    Raised,
    Violation,
    call,
    case,
    refuses,
    require,
    requirement,
    wait_until,
    watching,
)
from mlconform.contracts.collector.harness import job_steps
from mlconform.contracts.collector.harness.collectors import Collectors, Opened
from mlconform.contracts.collector.harness.event_log import Process, living
from mlconform.contracts.collector.harness.job_steps import LARGE, Await, Sleep, die, fault, hold
from mlconform.contracts.collector.harness.round_results import Collected
from mlconform.contracts.collector.harness.second_process import await_round
from mlconform.contracts.collector.harness.traps import Trap, TrappedPolicy
from mlconform.contracts.collector.protocol import CollectorAdapter


def open_with(collectors: Collectors, items: int, workers: int, **settings: Any) -> Opened:
    """By default without a deadline, which would end a round that waits for a dead worker."""
    collectors.require_apart(workers)
    return collectors.open(items, workers=workers, **settings)


def assert_accounted(collected: Collected, what: str) -> None:
    collected.assert_none_twice(f"when {what}")
    if not collected.is_whole and not collected.reports_failure:
        raise Violation(f"{what}, but no failure is reported: {collected}")


def assert_survives(opened: Opened, collected: Collected, what: str) -> None:
    assert_accounted(collected, what)
    opened.attempt()  # An error in this round says nothing yet of the later ones.
    opened.assert_works_or_raises(f"after {what}")
    refuses(opened.close)


def kill_a_busy_worker(collectors: Collectors, opened: Opened) -> Collected:
    """It dies with its queue filled, and while the other worker is busy."""
    collected = opened.attempt([Sleep(0.3), die], [Sleep(0.3 + collectors.pause)])
    collected.culprit()
    return collected


def kill(collectors: Collectors, victim: Process) -> None:
    victim.kill()
    require(
        call(wait_until, victim.has_ended_fully, collectors.overdue),
        "the worker dies of SIGKILL, but it is still running",
    )


def kill_an_idle_worker(collectors: Collectors, opened: Opened) -> None:
    victim = opened.collect().log.events("start")[0].process
    call(time.sleep, collectors.pause)  # for the round's own clean-up
    kill(collectors, victim)
    # Or the machine's load would decide whether the collector hears of it before the round.
    call(time.sleep, collectors.pause)


@requirement("COL-17", case("few", items=4), case("many", items=50), seconds=2)
def test_survives_a_death_in_a_job(collectors: Collectors, items: int) -> None:
    """The later calls must end within the time limit. COL-18 judges what they give."""
    opened = open_with(collectors, items, workers=2)

    assert_accounted(kill_a_busy_worker(collectors, opened), "a worker died in a job")
    opened.attempt()
    refuses(opened.close)


@requirement("COL-17", case("idle"), seconds=2)
def test_survives_a_death_between_rounds(collectors: Collectors) -> None:
    kill_an_idle_worker(collectors, opened := open_with(collectors, 4, workers=2))

    opened.attempt()
    refuses(opened.close)


@requirement("COL-17", case("every-job"), seconds=2)
def test_survives_jobs_that_end_every_worker(collectors: Collectors) -> None:
    """All at once, again on a retry, and with the status of a worker that retires."""
    opened = open_with(collectors, 3, workers=2)
    ending = [Await("start", 2, collectors.pause), fault, job_steps.Exit(0)]

    collected = opened.attempt(rest=ending)

    collected.culprit()
    assert_survives(opened, collected, "every job ended its worker with status 0")


def idle_workers(collectors: Collectors, opened: Opened) -> list[Process]:
    opened.warm_up()
    call(time.sleep, collectors.pause)  # for the round's own clean-up
    if not (workers := living(opened.workers())):
        raise NotApplicable("No worker outlives a round, so none is known before it gets a job.")
    return workers


@requirement("COL-17", case("receiving"), seconds=2)
def test_survives_a_death_while_a_job_is_unpickled(collectors: Collectors) -> None:
    opened = open_with(collectors, 4, workers=2)
    victims, plan = frozenset(idle_workers(collectors, opened)), opened.plan()
    trap = Trap(plan.log, "deadly", victims).arm()

    collected = opened.run(plan, TrappedPolicy(plan.policy(), trap))

    if not trap.has_acted:
        raise NotApplicable("No worker unpickles the policy.")
    assert_survives(opened, collected, "a worker died while it received a job")


@requirement("COL-17", case("receiving-large"), seconds=2)
def test_survives_a_death_with_a_job_half_sent(collectors: Collectors) -> None:
    """Stopped workers read nothing, so the job fills their pipe before they die."""
    opened = open_with(collectors, 2, collectors.fewest_workers)
    victims, plan = idle_workers(collectors, opened), opened.plan(ballast=bytes(LARGE))

    def kill_all() -> bool:
        for victim in victims:
            victim.kill()
        return True

    collectors.callback(kill_all)
    for victim in victims:
        victim.kill(signal.SIGSTOP)
    with watching(kill_all, collectors.pause):
        collected = opened.run(plan)
    kill_all()

    assert_survives(opened, collected, "all workers died while a large job was sent to them")


def collect_a_large_result(adapter: CollectorAdapter, folder: Path, time_limit: float) -> None:
    with Collectors(adapter, time_limit, folder) as collectors:
        opened = open_with(collectors, 2, collectors.fewest_workers)
        collected = opened.attempt([hold, job_steps.Bulk(LARGE)])

        what, item = "a worker died while it sent a result", collected.log.items("start")[:1]
        for each in collected.trajectories:
            if each.item in item and each.extra != job_steps.bulk(LARGE):
                raise Violation(f"{what}: got {len(each.extra)} bytes of it, expected {LARGE}")
        assert_survives(opened, collected, what)


@requirement("COL-17", case("sending"), seconds=3)
def test_survives_a_death_with_a_result_half_sent(
    collectors: Collectors, processes: Processes
) -> None:
    """A stopped main process reads nothing, so the result fills the pipe before the worker dies."""
    folder = collectors.folder()
    with processes.open() as parent:
        parent.start(collect_a_large_result, folder, collectors.time_limit)
        log = await_round(parent, folder, lambda log: log.events("held"))
        main, (held, *_) = Process.of(parent.pid), log.events("held")

        main.kill(signal.SIGSTOP)
        call(wait_until, main.is_still, collectors.overdue)
        log.release()
        call(wait_until, lambda: held.item in log.items("end"), collectors.overdue)
        call(time.sleep, collectors.pause)
        call(wait_until, held.process.is_still, collectors.overdue)
        kill(collectors, held.process)
        main.kill(signal.SIGCONT)

        parent.result()


@requirement("COL-17", case("starting", is_first=True), case("replacement", is_first=False))
def test_survives_workers_that_die_as_they_start(collectors: Collectors, is_first: bool) -> None:
    """A new worker dies when it is forked, or else when it loads the job."""
    trap = collectors.trap("deadly")
    os.register_at_fork(after_in_child=trap.on_arrival)
    try:
        opened = open_with(
            collectors, 2, collectors.fewest_workers, trap=trap.arm() if is_first else trap
        )
    except Raised:
        if trap.has_acted:
            return
        raise NotApplicable("The framework refuses a job that is not a plain function.") from None
    if not is_first:
        opened.attempt()
        trap.arm()

    collected = opened.attempt([] if is_first else [die])

    if not is_first and not trap.has_acted:
        opened.attempt()  # It may start the new worker only now.
    if not trap.has_acted and not collected.log.events("fault"):
        raise NotApplicable("Its workers are not forked here, and do not unpickle the job.")
    trap.disarm()
    assert_survives(opened, collected, "every new worker died as it started")


@requirement(
    "COL-18",
    case("busy", is_busy=True, workers=2),
    case("idle", is_busy=False, workers=2),
    case("last", is_busy=True, workers=1),
    seconds=2,
)
def test_goes_on_without_a_dead_worker(collectors: Collectors, is_busy: bool, workers: int) -> None:
    deadline = collectors.if_capable("deadline", collectors.overdue)
    opened = open_with(collectors, 4, workers, deadline=deadline)
    (kill_a_busy_worker if is_busy else kill_an_idle_worker)(collectors, opened)
    # So that a dead worker, which fails every job at once, is the first to ask for more.
    slow = [Sleep(0.05)]

    # It may learn of the death only in this round.
    collected = opened.attempt(rest=slow)
    if not collected.is_whole and not collected.signals_failure:
        raise Violation(f"after a worker died, and with no job that fails, {collected}")
    opened.assert_works_or_raises("after a worker died", slow)
