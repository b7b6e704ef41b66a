"""The rounds that follow a bad one, and a second bad one."""

from mlconform.checking import NotApplicable, Violation, case, requirement
from mlconform.contracts.collector.harness import recovery
from mlconform.contracts.collector.harness.collectors import Collectors
from mlconform.contracts.collector.harness.job_steps import COMPLAINT
from mlconform.contracts.collector.harness.recovery import Mishap, Stage, go_through
from mlconform.contracts.collector.harness.round_results import assert_equal_tables, listed

NEEDS = {"failure": [], "death": ["processes"], "timeout": ["timeout"], "deadline": ["deadline"]}


def assert_right_results(stage: Stage, *, may_be_cut: bool) -> None:
    last = stage.rounds[-1]
    for each in stage.rounds:
        each.assert_fresh(f"This was {stage.when}.")
        each.assert_none_twice(stage.when)
        if not (each.is_whole or each.reports_failure or may_be_cut):
            raise Violation(f"with healthy jobs {stage.when}, {each}")
        if last.is_whole and COMPLAINT in f"{each.error} {each.failures}":
            raise Violation(f"{stage.when}, its error was reported again: {each}")
    if not last.is_whole and not last.error:
        raise Violation(f"with healthy jobs long {stage.when}, {last}")


def assert_right_state(stage: Stage, start: Stage) -> None:
    """Only what was right at the start, since other requirements cover the rest."""
    expected = {item: stage.stats.get(item, {}) for item in stage.given}
    assert_equal_tables(got=stage.given, expected=expected, when=f"given to its job {stage.when}")
    if start.rounds[-1].monitor and (got := stage.rounds[-1].counts):
        due = start.rounds[-1].counts
        if got != due and due == (recovery.ITEMS, 3 * recovery.ITEMS, 0):
            raise Violation(
                f"the monitor's successes, steps and unsuccessful items in a whole round "
                f"{stage.when}: got {got}, expected {due}"
            )


def assert_recovers(collectors: Collectors, mishap: Mishap) -> None:
    start, *stages = collectors.once(go_through, mishap)

    for stage in stages:
        if stage.stall:
            raise Violation(stage.stall)
        if stages[0].was_handled and not stage.was_handled:
            raise Violation(
                f"{stage.when}: its jobs were neither reported nor stopped, unlike the first time. "
                f"In all, {stage.bad}"
            )
        if stage.bad:
            stage.bad.assert_none_twice()
        assert_right_results(stage, may_be_cut=mishap == "deadline")
        if collectors.has("stats") and (lost := start.rounds[-1].items - stage.stats.keys()):
            raise Violation(f"items whose stats were gone {stage.when}: {listed(lost)}")
        assert_right_state(stage, start)


def stages_without_stall(collectors: Collectors, mishap: Mishap) -> list[Stage]:
    stages = collectors.once(go_through, mishap)
    if stages[-1].stall:
        raise NotApplicable("A round did not return, which COL-39 reports.")
    return stages


@requirement(
    "COL-39",
    *(case(mishap, needs=needs, mishap=mishap) for mishap, needs in NEEDS.items()),
    seconds=2,
    shares="recovery",
)
def test_goes_on_after_a_bad_round(collectors: Collectors, mishap: Mishap) -> None:
    assert_recovers(collectors, mishap)


@requirement(
    "COL-40",
    *(case(mishap, needs=needs, mishap=mishap) for mishap, needs in NEEDS.items()),
    shares="recovery",
)
def test_gets_its_workers_back(collectors: Collectors, mishap: Mishap) -> None:
    start, *stages = stages_without_stall(collectors, mishap)

    if not start.used_all_workers:
        raise NotApplicable("It never runs two jobs at once, which COL-28 reports.")
    for stage in stages:
        if mishap == "death" and stage.rounds[-1].error:
            raise NotApplicable("The collector raises once a worker has died.")
        if not stage.used_all_workers:
            raise Violation(
                f"for {collectors.overdue:g} s {stage.when}, no round ran whole on both workers "
                f"at once. At last, {stage.rounds[-1]}"
            )


@requirement("COL-41", seconds=3)
def test_goes_on_after_ctrl_c(collectors: Collectors) -> None:
    assert_recovers(collectors, "interrupt")


@requirement("COL-07", case("replaced", needs=["processes"]), shares="recovery")
def test_gives_a_new_worker_new_randomness(collectors: Collectors) -> None:
    start, *stages = stages_without_stall(collectors, "death")

    # Workers that are alike from the start fail the other cases.
    modules = [name for name, values in start.draws.items() if len(set(values)) == len(values)]
    for module in modules:
        seen = set(start.draws[module])
        for stage in stages:
            values = stage.draws.get(module, [])
            if repeated := [each for each in values if each in seen or values.count(each) > 1]:
                raise Violation(f"{module}.random() {stage.when}: got {repeated[0]} once more")
            seen.update(values)


@requirement("COL-15", case("timeout", needs=["timeout"]), shares="recovery")
def test_times_out_only_the_overlong_job(collectors: Collectors) -> None:
    bad = [stage.bad for stage in stages_without_stall(collectors, "timeout") if stage.bad]

    # On a busy machine, a healthy job too can exceed the timeout once.
    if all(len(each.items) < each.size - 1 for each in bad):
        raise Violation(f"when one job exceeded its timeout, other results were lost: {bad[0]}")


@requirement("COL-15", case("deadline", needs=["deadline"]), shares="recovery")
def test_keeps_what_was_done_by_the_deadline(collectors: Collectors) -> None:
    _, *stages = stages_without_stall(collectors, "deadline")

    # On a busy machine, a job can end just as the deadline comes.
    if all(stage.lost and stage.bad and not stage.bad.error for stage in stages):
        raise Violation(
            f"results that were ready by the deadline, but were lost: {listed(stages[0].lost)}. "
            f"In all, {stages[0].bad}"
        )
