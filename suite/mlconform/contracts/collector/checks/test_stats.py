"""Rewards and moving averages."""

import math
from collections.abc import Mapping, Sequence

from mlconform.checking import (
    NotApplicable,
    Raised,
    Violation,
    arrange,
    call,
    case,
    require,
    requirement,
)
from mlconform.contracts.collector.harness.collectors import Collectors, numbered
from mlconform.contracts.collector.harness.expected_stats import ExpectedStats, assert_near
from mlconform.contracts.collector.harness.job import Script
from mlconform.contracts.collector.harness.job_steps import (
    Await,
    Cost,
    Raise,
    Scale,
    Sleep,
    Valued,
    fault,
)
from mlconform.contracts.collector.harness.round_results import (
    assert_equal_tables,
    listed,
)
from mlconform.contracts.collector.protocol import CollectorAdapter, Stat

Costs = Mapping[str, float]


@requirement("COL-33", case("latest"))
def test_gives_a_job_the_latest_stats(collectors: Collectors) -> None:
    opened = collectors.open({f"item-{n}": {"f": 100.0 + n, "g": 50.0 + n} for n in range(4)})
    latest: dict[str, dict[str, Stat]] = {}

    # Falling, so that they also move a baseline that is the lowest cost so far.
    for cost in (40.0, 30.0, 20.0):
        collected = opened.collect(rest=[Cost(cost)])

        given = collected.given_stats()
        assert_equal_tables(
            got=given,
            expected={item: latest.get(item, {}) for item in given},
            when=f"as given to its job in round {collected.number}",
        )
        before, latest = latest, opened.stats()
        require(collected.items, "a job succeeds, but the round delivered no result")
        if stale := [item for item in collected.items if latest.get(item) == before.get(item)]:
            raise Violation(
                f"items that succeeded in round {collected.number}, but whose stats did not "
                f"change: {listed(stale)}"
            )


@requirement("COL-33", case("failed-at-first", warm_rounds=0), case("failed-later", warm_rounds=1))
def test_a_failed_job_changes_no_stats(collectors: Collectors, warm_rounds: int) -> None:
    opened = collectors.open(3, workers=1)
    for _ in range(warm_rounds):
        opened.collect(rest=[Cost(60.0)])
    before = opened.stats()

    culprits = opened.attempt([Raise()], rest=[Cost(20.0)]).log.items("fault")

    require(culprits, "the job that the suite set up to raise is run, but it never ran")
    item = culprits[0]
    got, expected = {item: opened.stats().get(item, {})}, {item: before.get(item, {})}
    assert_equal_tables(got=got, expected=expected, when="after its job raised")


@requirement("COL-33", case("out-of-order"))
def test_gives_each_item_its_own_stats(collectors: Collectors) -> None:
    """The first job ends last, and in the second round another one leaves a gap."""
    items = {f"item-{n}": {"main": 10.0 * n} for n in range(8, 12)}
    opened = collectors.open(items)
    expected = ExpectedStats(collectors.adapter, items, opened.config.decay)
    costs = {item: {"main": keys["main"] / 2} for item, keys in items.items()}
    last: Script = [Await("end", 2, collectors.pause), Sleep(0.1), Scale(0.5)]
    seconds: list[Script] = [[Scale(0.5)], [Raise()]]

    for second in seconds:
        collected = opened.attempt(last, second, rest=[Scale(0.5)])

        expected.follow(collected, costs, opened.stats())


def scores_zero(adapter: CollectorAdapter) -> bool:
    try:
        return all(math.isfinite(call(adapter.score, cost, 0.0)) for cost in (0.0, 3.0))
    except Raised:
        return False


@requirement(
    "COL-34",
    case(
        "example",
        defaults={"main": 100.0},
        decay=0.8,
        rounds=[{"main": c} for c in (80.0, 90.0, 80.0)],
    ),
    case(
        "keys",
        defaults={"f": 40.0, "g": 0.5},
        decay=0.25,
        rounds=[{"f": 55.5, "g": 0.5}, {"f": 0.125, "g": 3.0}, {"f": 1e6, "g": 1.0}],
    ),
    case("zero", defaults={"main": 0.0}, decay=0.5, rounds=[{"main": 0.0}, {"main": 3.0}]),
    case("no-decay", defaults={"main": 9.0}, decay=0.0, rounds=[{"main": 0.0}, {"main": 3.0}]),
)
def test_follows_the_formula(
    collectors: Collectors, defaults: Costs, decay: float, rounds: Sequence[Costs]
) -> None:
    adapter = collectors.adapter
    if not all(all(costs.values()) for costs in (defaults, *rounds)) and not scores_zero(adapter):
        raise NotApplicable("The adapter's score() is not defined for a cost or a baseline of 0.")
    items = numbered(2, **defaults)
    try:
        opened = collectors.open(items, workers=1, decay=decay)
    except Raised:
        if decay:
            raise
        raise NotApplicable("The collector refuses a decay of 0.") from None
    expected = ExpectedStats(adapter, items, decay)

    for costs in rounds:
        collected = opened.collect(rest=[Cost(costs)])

        collected.assert_whole(opened.corpus.names)
        expected.follow(collected, dict.fromkeys(items, costs), opened.stats())


@requirement("COL-34", case("reported", needs=["monitor"]))
def test_reports_rewards_against_the_default(collectors: Collectors) -> None:
    defaults = (100.0, 200.0, 50.0)
    opened = collectors.open(
        {f"item-{n}": {"main": cost} for n, cost in enumerate(defaults)}, workers=1
    )
    opened.collect(rest=[Cost(10.0)])

    monitor = opened.collect(rest=[Cost(80.0)]).monitor

    if monitor is None or monitor.mean_reward is None:
        raise NotApplicable("Its monitor has no mean reward.")
    expected = sum(arrange(collectors.adapter.score, 80.0, each) for each in defaults) / 3
    what = f"the mean reward for cost 80 against the defaults {defaults}"
    assert_near(got=monitor.mean_reward, expected=expected, what=what)


@requirement(
    "COL-35",
    case("nan", default=100.0, cost=math.nan, is_first=True),
    case("nan-later", default=100.0, cost=math.nan, is_first=False),
    case("infinite", default=100.0, cost=math.inf, is_first=True),
    case("negative-infinite", default=100.0, cost=-math.inf, is_first=True),
    case("infinite-default", default=math.inf, cost=50.0, is_first=True),
)
def test_keeps_non_finite_costs_out(
    collectors: Collectors, default: float, cost: float, is_first: bool
) -> None:
    opened = collectors.open({**numbered(2), "odd": {"main": default}}, workers=1)
    if not is_first:
        opened.collect()

    collected = opened.attempt([fault, Cost(cost)], rest=[Cost(50.0)])

    require(
        collected.log.events("fault") or collected.error,
        "the job with the non-finite cost is run, but it never ran",
    )
    for each in collected.trajectories:
        if not all(map(math.isfinite, each.rewards)):
            raise Violation(f"the rewards of {each.item}: got {each.rewards}, expected them finite")
    best = opened.best() if collectors.has("best") else {}
    for item, keys in opened.stats().items():
        if not all(map(math.isfinite, keys["main"])):
            raise Violation(
                f"the stats of {item}: got {keys['main']}, expected finite ones or none"
            )
    for item, entries in best.items():
        if not math.isfinite(entries["main"].cost):
            raise Violation(
                f"the best cost of {item}: got {entries['main'].cost}, expected it finite"
            )


@requirement("COL-37")
def test_completes_two_rounds(collectors: Collectors) -> None:
    items = numbered(100, main=1.0)
    nine = tuple(items)[10:100:10]
    opened = collectors.open(items, workers=4, round_size=9, sampler=nine)
    # By MLGO's formula, that cost makes the average 2.
    average = arrange(collectors.adapter.average, 1.0, 6.0, opened.config.decay, 1)

    for value in (1, 2):
        collected = opened.collect(rest=[Cost(6.0), Valued({"main": Stat(1.0, average)})])

        got = sorted((each.item, each.actions) for each in collected.trajectories)
        if got != [(item, [value] * 2) for item in nine]:
            raise Violation(
                f"round {value}: got {got}, expected [{value}, {value}] for each of {listed(nine)}"
            )
        counts = collected.monitor and (collected.monitor.successes, collected.monitor.steps)
        if counts != (9, 18):
            raise Violation(f"successes and steps of round {value}: got {counts}, expected (9, 18)")
