"""Deadlines, thresholds, timeouts and cancellation."""

import math
import time
from typing import Any

from mlconform.checking import NotApplicable, Violation, call, case, require, requirement
from mlconform.contracts.collector.harness import job_steps
from mlconform.contracts.collector.harness.collectors import Collectors, Opened
from mlconform.contracts.collector.harness.event_log import Log
from mlconform.contracts.collector.harness.interrupted_rounds import let_late_jobs_end
from mlconform.contracts.collector.harness.job import Script
from mlconform.contracts.collector.harness.job_steps import Await, Raise, Shell, Sleep, deafen, hold
from mlconform.contracts.collector.harness.round_results import Collected, listed
from mlconform.contracts.collector.harness.watchers import releasing

QUICK: Script = ()


@requirement("COL-21", case("stuck", is_next=False), case("next-round", is_next=True), seconds=3)
def test_keeps_the_deadline(collectors: Collectors, is_next: bool) -> None:
    limit = collectors.soon + collectors.overdue
    # So many that a deadline for each job would add up to the limit.
    opened = collectors.open(math.ceil(limit / collectors.soon) + 3, deadline=collectors.soon)

    collected = opened.warm_up().attempt(QUICK, rest=[deafen, hold], release_after=limit)
    require(
        collected.log.events("held"),
        "a job starts before the deadline, but none did. On a slow machine, raise --timeout",
    )
    if is_next:
        with releasing(collected.log, limit):
            # Too large to be left in the pipe of a worker that reads nothing.
            collected = opened.attempt(ballast=bytes(1 << 20))

    which = "the round that follows one" if is_next else "a round"
    assert_in_time(collectors, collected, f"{which} with stuck jobs")


@requirement("COL-21", case("trickle"), seconds=2)
def test_keeps_the_deadline_while_answers_arrive(collectors: Collectors) -> None:
    limit, each = collectors.soon + collectors.overdue, collectors.soon / 4
    opened = collectors.open(math.ceil(limit / each) + 2, workers=1, deadline=collectors.soon)

    collected = opened.attempt(rest=[job_steps.Linger(each)], release_after=limit)

    assert_in_time(collectors, collected, f"a round in which a job finishes every {each:g} s")


def assert_in_time(collectors: Collectors, collected: Collected, which: str) -> None:
    if collected.seconds >= (limit := collectors.soon + collectors.overdue):
        raise Violation(
            f"{which}: collect() did not return until the suite released the jobs after {limit:g} "
            f"s, with a deadline of {collectors.soon} s"
        )


@requirement("COL-22", case("met"))
def test_ends_at_a_threshold(collectors: Collectors) -> None:
    """The last jobs are stuck, and then the first too, unless others wait in a queue behind it."""
    opened = collectors.open(10, thresholds=[(0.8, 0.0)])
    first: Script = [Await("end", 8, 2 * collectors.pause), job_steps.hold_unless_gave_up]

    for scripts in ([], [first]):
        limit = 2 * collectors.pause + collectors.overdue
        collected = opened.collect(*scripts, *[QUICK] * 8, rest=[hold], release_after=limit)

        if collected.was_released:
            raise Violation("with 8 of 10 jobs done and a threshold of 0.8, it waited for others")
        let_late_jobs_end(collectors, collected.log)


@requirement("COL-22", case("not-before"), seconds=2)
def test_waits_for_a_threshold(collectors: Collectors) -> None:
    """Twice, so that a count which runs on from the first round shows."""
    opened = collectors.open(10, thresholds=[(0.75, 0.0)])
    eighth: Script = [Sleep(collectors.pause)]

    for _ in range(2):
        limit = collectors.pause + collectors.overdue
        collected = opened.collect(*[QUICK] * 7, eighth, rest=[hold], release_after=limit)

        if len(collected.items) < 8:
            raise Violation(f"with a threshold of 0.75, {collected}")
        let_late_jobs_end(collectors, collected.log)


@requirement("COL-22", case("out-of-reach"))
def test_ends_when_a_threshold_is_out_of_reach(collectors: Collectors) -> None:
    """Whatever the round gives, it must end within the time limit."""
    opened = collectors.open(4, workers=1, thresholds=[(0.75, 0.0)])

    opened.attempt([Raise()], [Raise()]).culprit()


@requirement("COL-22", case("timed", needs=["timed_quorum"]), seconds=2)
def test_keeps_a_thresholds_time(collectors: Collectors) -> None:
    due, deadline = collectors.soon, collectors.time_limit
    opened = collectors.open(10, deadline=deadline, thresholds=[(0.9, 0), (0.5, due / deadline)])

    collected = opened.collect(*[QUICK] * 5, rest=[hold], release_after=due + collectors.overdue)

    # A clock that counts whole seconds may be half a second early.
    if collected.was_released or collected.seconds < due - 0.5:
        raise Violation(
            f"a round with half of its jobs done should end after {due} s, by its threshold: "
            f"got {'no end within ' * collected.was_released}{collected.seconds:.1f} s"
        )


@requirement("COL-23", seconds=2)
def test_counts_only_successes(collectors: Collectors) -> None:
    opened = collectors.open(10, thresholds=[(0.5, 0.0)])
    opened.collect()
    failing: list[Script] = [[Raise()]] * 5

    collected = opened.attempt(*failing, rest=[hold], release_after=2 * collectors.pause)

    require(
        collected.log.events("fault"),
        "the jobs that the suite set up to raise are run, but none ran",
    )
    if collected.error:
        raise NotApplicable("collect() raises when a job fails, so no threshold is reached.")
    if len(collected.items) < 5:
        raise Violation(f"with 5 jobs that raise, 5 slow ones and a threshold of 0.5, {collected}")


def assert_children_end(collectors: Collectors, log: Log, who: str, when: str) -> None:
    children = log.children()
    require(
        children, f"the jobs' {who} start in time, but none did. On a slow machine, raise --timeout"
    )
    if log.gate.exists():
        raise Violation(
            f"{who} {when}: the collector waited for these processes until the suite killed them"
        )
    if left := collectors.survivors(children):
        raise Violation(
            f"{who} still running {collectors.overdue:g} s {when}: got {len(left)} of "
            f"{len(children)}, expected none"
        )


def run_over_the_timeout(collectors: Collectors, script: str) -> Collected:
    opened = collectors.open(3, workers=1, job_timeout=collectors.soon)
    # The control: a child that is in time is left alone.
    if not (control := opened.collect(rest=[Shell("sleep 0.1")])).is_whole:
        raise Violation(
            f"with child processes that take 0.1 s and a timeout of {collectors.soon} s, {control}"
        )
    limit = collectors.soon + collectors.overdue
    return opened.attempt(QUICK, QUICK, [Shell(script)], release_after=limit)


@requirement(
    "COL-24",
    case("plain", script=job_steps.SLEEPER),
    case("ignores-sigterm", script=job_steps.DEAF_SLEEPER),
    seconds=2,
)
def test_stops_an_overlong_child(collectors: Collectors, script: str) -> None:
    collected = run_over_the_timeout(collectors, script)

    assert_children_end(collectors, collected.log, "children", "after their timeout")
    if collected.is_whole or not collected.reports_failure:
        raise Violation(f"a job exceeded its timeout, but no failure is reported: {collected}")


def cancel(
    collectors: Collectors, script: str, items: int = 3, **settings: Any
) -> tuple[Opened, Log]:
    """A round whose deadline comes while each worker waits for a child."""
    opened = collectors.open(items, deadline=collectors.soon, **settings).warm_up()
    limit = collectors.soon + collectors.overdue
    stuck: Script = [job_steps.note_if_cancelled, Shell(script)]
    return opened, opened.attempt(rest=stuck, release_after=limit).log


@requirement(
    "COL-25",
    case(
        "scenario",
        needs=["corpus"],
        script=job_steps.SLEEPER,
        settings={"items": 200, "round_size": 4, "workers": 4},
    ),
    case("ignores-sigterm", script=job_steps.DEAF_SLEEPER, settings={}),
    seconds=2,
)
def test_ends_the_children(collectors: Collectors, script: str, settings: dict[str, Any]) -> None:
    opened, log = cancel(collectors, script, **settings)

    assert_children_end(collectors, log, "children", "after the deadline")
    opened.assert_works("after a cancelled round")


@requirement("COL-25", case("quorum", needs=["quorum"]))
def test_ends_the_children_at_a_threshold(collectors: Collectors) -> None:
    opened = collectors.open(2, thresholds=[(0.5, 0.0)])
    first: Script = [job_steps.AwaitChild(collectors.patience)]
    limit = collectors.patience + collectors.overdue

    collected = opened.collect(first, [Shell(job_steps.SLEEPER)], release_after=limit)

    assert_children_end(collectors, collected.log, "children", "after the threshold was met")
    if not (later := opened.collect(rest=[Shell("echo")])).items:
        raise Violation(f"with healthy jobs after a cancelled round, {later}")


@requirement(
    "COL-26",
    case("cancel", event="the deadline"),
    case("timeout", needs=["timeout"], event="the timeout"),
    case("close", event="close()"),
    seconds=2,
)
def test_ends_the_grandchildren(collectors: Collectors, event: str) -> None:
    if event == "the timeout":
        log = run_over_the_timeout(collectors, job_steps.NESTED_SLEEPER).log
    else:
        opened, log = cancel(collectors, job_steps.NESTED_SLEEPER)
        if event == "close()":
            with releasing(log, collectors.overdue):
                opened.close()

    assert_children_end(collectors, log, "grandchildren", f"after {event}")


@requirement("COL-27", seconds=3)
def test_starts_nothing_after_cancelling(collectors: Collectors) -> None:
    _, log = cancel(collectors, job_steps.SLEEPER, items=12)
    require(
        log.children(),
        "a job starts its child process before the deadline, but none did. On a slow machine, "
        "raise --timeout",
    )

    if log.gate.exists() or collectors.survivors(log.children()[:1]):
        raise NotApplicable("The collector did not cancel the running jobs, which COL-25 reports.")
    # No event says that nothing starts. A wait that is too short can only let it pass.
    call(time.sleep, collectors.pause)

    if late := log.items("after-cancel"):
        raise Violation(f"jobs that started after the first child was killed: {listed(late)}")
