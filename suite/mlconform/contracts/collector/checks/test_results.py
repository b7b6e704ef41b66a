"""What a round delivers."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlconform.checking import (
    ForAll,
    NotApplicable,
    Violation,
    call,
    case,
    require,
    requirement,
)
from mlconform.contracts.collector.harness import job_steps
from mlconform.contracts.collector.harness.collectors import Collectors, Items, numbered
from mlconform.contracts.collector.harness.interrupted_rounds import (
    Ending,
    cut_short,
    let_late_jobs_end,
    open_for,
)
from mlconform.contracts.collector.harness.job import DEFAULT_COST, Script, steps_of
from mlconform.contracts.collector.harness.job_steps import (
    Await,
    Cost,
    Release,
    Shell,
    Sleep,
    Vary,
    hold,
)
from mlconform.contracts.collector.harness.round_results import Delivered, Draws, draws_in, listed
from mlconform.contracts.collector.harness.watchers import releasing, while_jobs_end

# As in a real corpus, only the folder or only the suffix tells some names apart.
PATHS = {f"lib{n}/x.{suffix}": {"main": DEFAULT_COST} for n in range(10) for suffix in ("c", "cc")}


@requirement(
    "COL-01",
    case("one", items=1, settings={}),
    case("many", items=101, settings={}),
    case("sampled", needs=["corpus"], items=PATHS, settings={"round_size": 7}),
    case("quorum", needs=["quorum"], items=21, settings={"thresholds": [(1.0, 0.0)]}),
)
def test_gives_one_result_per_item(
    collectors: Collectors, items: int | Items, settings: dict[str, Any]
) -> None:
    opened = collectors.open(items, **settings)
    others: list[Script] = [[]] * (opened.config.round_size - 1)

    # The last job takes longer than the target needs to lose its patience.
    opened.collect(*others, [Sleep(collectors.pause)]).assert_whole(opened.corpus.names)
    opened.collect().assert_whole(opened.corpus.names)


@requirement("COL-01", case("deadline", needs=["deadline"]), seconds=3)
def test_gives_each_round_its_own_deadline(collectors: Collectors) -> None:
    opened = collectors.open(2, deadline=collectors.soon).warm_up()

    call(time.sleep, collectors.soon + collectors.pause)

    when = f"that take a quarter of the deadline, {collectors.soon} s or more after open()"
    opened.assert_works(when, [Sleep(collectors.soon / 4)])


@requirement("COL-01", case("timeout", needs=["timeout"]), seconds=3)
def test_gives_each_job_its_own_timeout(collectors: Collectors) -> None:
    opened = collectors.open(5, workers=collectors.fewest_workers, job_timeout=collectors.soon)
    each = collectors.soon / 4

    when = f"of {each:g} s each, which wait in the queue, and a timeout of {collectors.soon} s"
    opened.assert_works(when, [Shell(f"sleep {each}")])


@requirement("COL-01", case("flood"), seconds=2)
def test_takes_more_jobs_than_a_queue_holds(collectors: Collectors, for_all: ForAll) -> None:
    """The jobs fill any pipe to the workers, and the results any pipe back."""
    opened = collectors.open(17_000 if for_all.thorough else 1100, workers=1)
    plan = opened.plan(rest=[job_steps.Bulk(2000)], ballast=bytes(2000))

    with while_jobs_end(plan.log):
        collected = opened.run(plan)

    collected.assert_whole(opened.corpus.names)


@requirement("COL-01", case("empty"))
def test_takes_an_empty_result_for_no_signal(collectors: Collectors) -> None:
    """It may refuse such a result, but not take it for the end of the work, or for none yet."""
    opened = collectors.open(4, workers=1)

    for step, what in ((job_steps.give_no_keys, "keys"), (job_steps.give_no_steps, "steps")):
        collected = opened.attempt([], [step])

        lost = set(opened.corpus.names) - collected.items - set(collected.log.items("empty"))
        if lost and not collected.signals_failure:
            raise Violation(f"when a job's result had no {what}, these were lost: {listed(lost)}")


def assert_same_steps(where: str, got: Delivered, *due: Sequence[object]) -> None:
    for name, expected in zip(("actions", "observations"), due, strict=True):
        if len(values := getattr(got, name)) != len(expected):
            raise Violation(f"{name} of {where}: got {len(values)}, expected {len(expected)}")
        for step, (seen, wanted) in enumerate(zip(values, expected, strict=True)):
            if seen != wanted:
                raise Violation(f"{name}[{step}] of {where}: got {seen!r}, expected {wanted!r}")


@requirement("COL-02")
def test_keeps_each_trajectory_whole(collectors: Collectors) -> None:
    keys, most = {"f": 100.0, "g": 50.0, "h": 70.0}, 3000
    opened = collectors.open(numbered(8, **keys))
    collected = opened.collect(rest=[Vary(most)])

    require(collected.trajectories, "the round delivers a trajectory, but it gave none")
    for each in collected.trajectories:
        due = steps_of(each.item, each.key, each.number, job_steps.length_of(each.item, most))
        assert_same_steps(f"{each.item}, key {each.key}", each, *due)
    for item in collected.items:
        found = {each.key for each in collected.trajectories if each.item == item}
        if found != set(keys):
            raise Violation(f"keys of {item}: got {listed(found)}, expected {listed(keys)}")
    # Shorter than the first, so that the rest of a buffer that is used again shows too.
    for each in opened.collect(rest=[job_steps.give_edge_values]).trajectories:
        observations = each.observations[0], *job_steps.EDGE_OBSERVATIONS
        where = f"{each.item}, key {each.key}, in the second round"
        assert_same_steps(where, each, job_steps.EDGE_ACTIONS, observations)


@requirement("COL-03")
def test_uses_the_rounds_policy(collectors: Collectors) -> None:
    """Past round 10, which sorts before round 9 as text, and then back to the first policy."""
    opened = collectors.open(8)
    together = [Await("start", 2, collectors.pause)]
    sizes = [0] * 3 + [5000] + [0] * 7
    plans = [opened.plan(together, together, ballast=bytes(size)) for size in sizes]

    for plan in [*plans, plans[0]]:
        collected = opened.run(plan).unless_raised()

        require(collected.trajectories, "the round delivers a trajectory, but it gave none")
        collected.assert_fresh("No job of that round was left unfinished.")
        for start in plan.log.events("start"):
            if (got := start.facts["policy_size"]) != (expected := len(plan.policy())):
                raise Violation(
                    f"bytes of the policy in round {plan.number}: got {got}, expected {expected}"
                )


@requirement(
    "COL-04",
    case("deadline", needs=["deadline"], ending="deadline", overlaps=False),
    case("deadline-overlapping", needs=["deadline"], ending="deadline", overlaps=True),
    case("quorum-overlapping", needs=["quorum"], ending="quorum", overlaps=True),
    case("failure", ending="failure", overlaps=False),
    case("failure-overlapping", ending="failure", overlaps=True),
    seconds=2,
)
def test_drops_late_work(collectors: Collectors, ending: Ending, overlaps: bool) -> None:
    """The late jobs end before the next round, or while it runs on a third worker."""
    opened = open_for(collectors, ending, workers=2 + overlaps)
    # Every other cost is the default, so that any trace of a late one shows.
    first = cut_short(collectors, opened, ending, [hold, Cost(1.0)])
    why = "Its job was still running when that round ended."

    if overlaps:
        # The late answers come after most fresh ones, which so cannot overwrite them.
        quick: list[Script] = [[]] * (1 if ending == "quorum" else opened.config.round_size - 1)
        # By the clock only where the fresh jobs wait for the late ones.
        with releasing(first.log, collectors.soon / 2):
            opened.attempt(*quick, rest=[Release(first.log), Sleep(0.5)]).assert_fresh(why)
    let_late_jobs_end(collectors, first.log)
    opened.attempt(rest=[Sleep(0.1)]).assert_fresh(why)
    later = opened.until(lambda collected: collected.items or collected.error)
    later.assert_fresh(why)

    if not later.items:
        raise NotApplicable("The later rounds deliver no results that could be checked.")
    stats = opened.stats() if collectors.has("stats") else {}
    best = opened.best() if collectors.has("best") else {}
    figures = [("average", item, keys["main"].average) for item, keys in stats.items()]
    figures += [("best cost", item, keys["main"].cost) for item, keys in best.items()]
    for name, item, got in figures:
        if not np.isclose(got, DEFAULT_COST):
            raise Violation(
                f"the {name} of {item}: got {got:g}, expected {DEFAULT_COST:g}. Only a job that "
                f"ended after round {first.number} had another cost."
            )


def draws_of_two_rounds(collectors: Collectors) -> tuple[Draws, Draws]:
    """Of the first round, and of both. They have the same policy, as after a skipped update."""
    np.random.random()  # As in any training script, the parent's generator is in use.
    opened = collectors.open(3, workers=3, seed=collectors.if_capable("corpus", 1))
    plan = opened.plan(rest=[job_steps.draw, Await("draw", 3, collectors.patience)])

    opened.run(plan).unless_raised()
    if len({draw.thread for draw in plan.log.events("draw")}) < 2:
        raise NotApplicable("All jobs ran on one worker.")
    first = draws_in(plan.log)
    opened.run(plan).unless_raised()
    return first, draws_in(plan.log)


@requirement(
    "COL-07", case("python", module="random"), case("numpy", module="numpy.random"), shares="draws"
)
def test_gives_workers_their_own_randomness(collectors: Collectors, module: str) -> None:
    first, both = (draws[module] for draws in collectors.once(draws_of_two_rounds))

    if len(set(first)) < len(first):
        raise Violation(f"{module}.random() in 3 jobs at once: got {first}, expected all distinct")
    if len(set(both)) < len(first) + 3:
        raise Violation(
            f"{module}.random() in a second round with the same policy: got {both[len(first) :]} "
            f"after {first}, expected 3 new numbers"
        )


@requirement(
    "COL-20",
    case("policy", what="policy"),
    case("result", what="result"),
    case("child-output", needs=["children"], what="output"),
)
def test_carries_megabytes(collectors: Collectors, what: str) -> None:
    data, path = job_steps.bulk(job_steps.LARGE), collectors.folder() / "output"
    path.write_bytes(data)
    scripts: dict[str, Script] = {
        "policy": [job_steps.sum_policy],
        "result": [Sleep(0.1), job_steps.Bulk(len(data))],
        "output": [Shell(f"printf '%100000s\\n' '' >&2; cat '{path}'"), job_steps.sum_output],
    }
    # With a timeout, a child that is stuck on a full pipe shows as a failure and not as a hang.
    timeout = collectors.if_capable("timeout", collectors.time_limit / 4)
    opened = collectors.open(2, workers=collectors.fewest_workers, job_timeout=timeout)

    collected = opened.collect(rest=scripts[what], ballast=data if what == "policy" else b"")

    if not collected.is_whole:
        raise Violation(f"with 8 MB in each job's {what}, {collected}")
    for each in collected.trajectories:
        got = job_steps.checksum(each.extra) if what == "result" else each.extra
        if got != (expected := job_steps.checksum(data)):
            raise Violation(
                f"the {what} for {each.item}: got {got.decode()}, expected {expected.decode()}"
            )


@requirement("COL-20", case("both-ways"))
def test_sends_a_large_job_while_a_large_result_is_due(collectors: Collectors) -> None:
    """If each side writes before it reads, and neither message fits the pipe, both wait."""
    size = job_steps.LARGE // 4
    opened = collectors.open(4, padding=size, workers=collectors.fewest_workers)

    collected = opened.collect(rest=[job_steps.Bulk(size)], ballast=bytes(size))

    if not collected.is_whole:
        raise Violation(f"with 2 MB in each item, in the policy and in each result, {collected}")


@requirement("COL-20", case("printing"))
def test_lets_a_job_print(collectors: Collectors) -> None:
    opened = collectors.open(2, workers=collectors.fewest_workers)

    if not (collected := opened.attempt([job_steps.print_much])).is_whole:
        raise Violation(f"with 100 kB on a job's standard output and standard error, {collected}")


@requirement(
    "COL-38",
    case("next-round", is_cut=False),
    case("late", needs=["deadline"], is_cut=True),
    seconds=2,
)
def test_leaves_delivered_results_alone(collectors: Collectors, is_cut: bool) -> None:
    opened = open_for(collectors, "deadline") if is_cut else collectors.open(4)
    first = cut_short(collectors, opened, "deadline", [hold]) if is_cut else opened.collect()
    if first.error:
        raise NotApplicable("collect() raises at the deadline, so it delivers nothing to check.")

    def assert_unchanged(when: str) -> None:
        again = opened.read(first.native)
        for name in again._fields:
            if (got := getattr(again, name)) != (expected := getattr(first, name)):
                raise Violation(
                    f"the {name} of round {first.number}, {when}: got {got!r:.300}, and it had "
                    f"delivered {expected!r:.300}"
                )

    require(first.trajectories, "the round delivers a trajectory, but it gave none")
    if is_cut:
        let_late_jobs_end(collectors, first.log)
        call(time.sleep, collectors.pause)
        assert_unchanged("after its late jobs ended")
    opened.attempt(rest=[Cost(50.0), Vary(9)])
    assert_unchanged("after the next round")
    opened.make_room()
    assert_unchanged("after close()")
