"""Jobs that go wrong, and what cannot be sent to a worker or back."""

import queue
from concurrent.futures import CancelledError

from mlconform.checking import (
    NotApplicable,
    ProtocolError,
    Raised,
    Violation,
    case,
    refuses,
    requirement,
)
from mlconform.contracts.collector.harness import job_steps
from mlconform.contracts.collector.harness.collectors import Collectors
from mlconform.contracts.collector.harness.job import Script
from mlconform.contracts.collector.harness.job_steps import (
    Await,
    Cost,
    Raise,
    Shell,
    Sleep,
    Wrap,
    fault,
)
from mlconform.contracts.collector.harness.round_results import Collected, listed
from mlconform.contracts.collector.harness.traps import Effect, TrappedPolicy

# A pool's own loops catch these, to learn of an empty queue, a closed pipe or a cancelled job.
POOLS_OWN_ERRORS = (TimeoutError, queue.Empty, EOFError, BrokenPipeError, KeyError, CancelledError)
EFFECTS: tuple[Effect, ...] = ("unserialisable", "unrebuildable")


def assert_reported(collected: Collected, what: str) -> None:
    culprit = collected.culprit()
    if culprit in collected.items:
        raise Violation(f"the job on {culprit} {what}, but the round has a result for it")
    if collected.monitor and collected.monitor.successes >= collected.size:
        raise Violation(f"the job on {culprit} {what}, but is counted as a success")
    if not collected.reports_failure:
        raise Violation(f"the job on {culprit} {what}, but no failure is reported: {collected}")


@requirement(
    "COL-14",
    case("exception", script=[Raise()], what="raised"),
    # Inside map() or a generator, this one reads as the end of the work.
    case("stop-iteration", script=[Raise(StopIteration)], what="raised StopIteration"),
)
def test_reports_a_job_that_raises(collectors: Collectors, script: Script, what: str) -> None:
    opened = collectors.open(12)
    opened.collect(rest=[Shell("echo 1")])

    assert_reported(opened.attempt([], script), what)


@requirement(
    "COL-14",
    case(
        "child",
        needs=["children"],
        scripts={
            "ran a child process that exited with status 3": [fault, Shell("echo 1; exit 3")],
            "ran a child process that a signal killed": [fault, Shell("echo 1; kill -9 $$")],
        },
    ),
    case(
        "mistakable",
        scripts={f"raised {kind.__name__}": [Raise(kind)] for kind in POOLS_OWN_ERRORS}
        | {"raised an error with a message of 1 MB": [Raise(padding=1 << 20)]},
    ),
    case("falsy", scripts={"raised an exception that is falsy": [Raise(job_steps.FalsyError)]}),
    case("base-exception", scripts={"raised a BaseException": [Raise(job_steps.Abort)]}),
)
def test_reports_any_kind_of_failure(collectors: Collectors, scripts: dict[str, Script]) -> None:
    opened = None
    for what, script in scripts.items():
        if not opened:
            opened = collectors.open(3, workers=collectors.fewest_workers)
            opened.collect(rest=[Shell("echo 1")])
        try:
            collected = opened.attempt([], [], script)
        except ProtocolError as error:  # The adapter could read the round before.
            raise Violation(f"a job {what}, and the round gave a broken result. {error}") from None

        assert_reported(collected, what)
        if not opened.attempt().is_whole:  # It may end at its first failure.
            opened.make_room()
            opened = None


@requirement(
    "COL-15",
    case("raises", script=[Raise()], says=job_steps.COMPLAINT),
    case("exits", script=[fault, job_steps.exit_politely], says=""),
    case("exits-at-once", needs=["processes"], script=[fault, job_steps.Exit(3)], says=""),
    case("nonsense", script=[fault, Cost(None)], says=""),
)
def test_keeps_the_other_results(collectors: Collectors, script: Script, says: str) -> None:
    opened = collectors.open(6)

    # The others end after the fault, where a framework that fails fast would lose them.
    collected = opened.attempt(script, rest=[Await("fault", 1, collectors.patience), Sleep(0.1)])

    culprit = collected.culprit()
    collected.assert_none_twice("when a job failed")
    if lost := set(opened.corpus.names) - collected.items - {culprit}:
        raise Violation(
            f"when the job on {culprit} failed, these other items' results were lost: "
            f"{listed(lost)}. In all, {collected}"
        )
    # A framework that never looks at a cost may hand on any.
    is_named = any(culprit in text and says in text for text in collected.failures)
    if culprit not in collected.items and not is_named:
        what = f"{culprit} and {says!r}" if says else culprit
        raise Violation(f"no failure record names {what}: {collected}")


@requirement("COL-16")
def test_signals_a_round_without_success(collectors: Collectors) -> None:
    opened = collectors.open(4, workers=1)
    opened.collect()

    collected = opened.attempt(rest=[Raise()])

    collected.culprit()
    if not collected.signals_failure:
        raise Violation(f"every job raised, but no failure is reported: {collected}")


@requirement(
    "COL-19",
    case("result-unserialisable", script=[fault, Wrap(job_steps.UnpicklableCost)]),
    case("result-unrebuildable", script=[fault, Wrap(job_steps.UnrebuildableCost)]),
    case("exception-unserialisable", script=[Raise(job_steps.UnpicklableError)]),
    case("exception-unrebuildable", script=[Raise(job_steps.UnrebuildableError)]),
)
def test_reports_what_cannot_cross(collectors: Collectors, script: Script) -> None:
    opened = collectors.open(4)  # A deadline would end the wait for a lost answer, and hide it.

    collected = opened.attempt([], [Sleep(0.1), *script])

    # A framework that makes a plain number of the cost has nothing to report.
    if collected.culprit() not in collected.items or isinstance(script[-1], Raise):
        assert_reported(collected, "gave a result or an exception that does not survive pickling")
    opened.assert_works_or_raises("after an answer that does not survive pickling")
    refuses(opened.close)


@requirement("COL-19", case("policy"))
def test_reports_a_policy_that_cannot_cross(collectors: Collectors) -> None:
    opened = collectors.open(4, workers=collectors.fewest_workers)
    traps = [collectors.trap(effect).arm() for effect in EFFECTS]

    for trap in traps:
        collected = opened.run(plan := opened.plan(), TrappedPolicy(plan.policy(), trap))

        if not collected.is_whole and not collected.reports_failure:
            raise Violation(f"the policy is {trap.effect}, but no failure is reported: {collected}")
        opened.assert_works_or_raises(f"after a policy that is {trap.effect}")
    refuses(opened.close)
    if not any(trap.has_acted for trap in traps):
        raise NotApplicable("The policy is never pickled.")


@requirement("COL-19", case("job"))
def test_reports_a_job_that_cannot_cross(collectors: Collectors) -> None:
    traps = [collectors.trap(effect).arm() for effect in EFFECTS]

    for trap in traps:
        try:
            opened = collectors.open(4, trap=trap, workers=collectors.fewest_workers)
        except Raised:
            continue
        collected = opened.attempt()

        if not collected.is_whole and not collected.reports_failure:
            raise Violation(f"the job is {trap.effect}, but no failure is reported: {collected}")
        opened.make_room()
    if not any(trap.has_acted for trap in traps):
        raise NotApplicable("The job is never pickled.")
