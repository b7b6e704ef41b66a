"""The best trajectories, and what a later run loads of them and of the stats."""

import math
from collections.abc import Mapping
from pathlib import Path

from mlconform.checking import (
    Raised,
    call,
    case,
    requirement,
)
from mlconform.contracts.collector.harness.collectors import Collectors, Items, Opened, numbered
from mlconform.contracts.collector.harness.expected_stats import ExpectedStats
from mlconform.contracts.collector.harness.job import steps_of
from mlconform.contracts.collector.harness.job_steps import (
    Cost,
)
from mlconform.contracts.collector.harness.round_results import (
    assert_equal_tables,
    copied_best,
)
from mlconform.contracts.collector.protocol import Best

Costs = Mapping[str, float]
BestTable = dict[str, dict[str, Best]]


def lowest(*tables: BestTable) -> BestTable:
    merged: BestTable = {}
    for table in tables:
        for item, entries in table.items():
            for key, entry in entries.items():
                if entry.cost < merged.setdefault(item, {}).setdefault(key, entry).cost:
                    merged[item][key] = entry
    return merged


def offered(items: Items, costs: Costs, number: int) -> BestTable:
    return {
        item: {key: Best(costs[key], steps_of(item, key, number, 3)[0]) for key in keys}
        for item, keys in items.items()
    }


def compete(opened: Opened, items: Items, *rounds: Costs) -> BestTable:
    """Run the rounds, and return their best trajectories."""
    return lowest(*(offered(items, c, opened.collect(rest=[Cost(c)]).number) for c in rounds))


@requirement("COL-36", case("rounds"))
def test_keeps_the_lowest_cost(collectors: Collectors) -> None:
    rounds = [{"f": f, "g": g} for f, g in ((80.0, 0.0), (70.0, 5.0), (70.0, 0.0), (90.0, 1.0))]
    opened = collectors.open(items := numbered(2, f=100.0, g=100.0), workers=1)
    when = "after costs of 80, 70, 70, 90 for f and 0, 5, 0, 1 for g"
    # With stats, COL-35 tries this. No cost is lower than a NaN that came first.
    if not collectors.has("stats"):
        opened.attempt(rest=[Cost(math.nan)])
        when += ", which followed a NaN"

    expected = compete(opened, items, *rounds)

    assert_equal_tables(got=opened.best(), expected=expected, when=when)


def loaded(collectors: Collectors, *paths: Path) -> BestTable:
    return copied_best(call(collectors.adapter.load_best, paths), "load_best()")


@requirement("COL-36", case("load"))
def test_keeps_the_best_through_a_file(collectors: Collectors) -> None:
    """The second save has less to write than the first."""
    opened = collectors.open(items := numbered(2, f=100.0, g=100.0), workers=1)
    path, expected = collectors.folder() / "best", lowest()

    for which, costs in (("", {"f": 70.015625, "g": 50.0}), (" again", {"f": 6.0, "g": 60.0})):
        expected = lowest(expected, compete(opened, items, costs))
        try:
            call(opened.collector.save_best, path)
        except Raised:  # It may refuse to save over a file.
            call(opened.collector.save_best, path := collectors.folder() / "best")

        when = f"after it was saved and loaded{which}"
        assert_equal_tables(got=loaded(collectors, path), expected=expected, when=when)


@requirement("COL-36", case("merge"))
def test_merges_the_best(collectors: Collectors) -> None:
    three = dict.fromkeys("fgh", 100.0)
    runs = {
        "A": ({"both": three, "ours": three}, {"f": 70.25, "g": 50.0, "h": 30.0}),
        # Lower, equal, higher, and a key and an item that the first file lacks.
        "B": (
            {"both": three | {"i": 100.0}, "theirs": three},
            {"f": 60.5, "g": 50.0, "h": 40.0, "i": 9.0},
        ),
    }
    folder, tables = collectors.folder(), {}
    for name, (items, costs) in runs.items():
        opened = collectors.open(items, workers=1)
        tables[name] = compete(opened, items, costs)
        call(opened.collector.save_best, folder / name)
        opened.make_room()

    for names in ("AB", "BA", "ABA", "A"):
        got = loaded(collectors, *(folder / name for name in names))

        expected = lowest(*(tables[name] for name in names))
        assert_equal_tables(got=got, expected=expected, when=f"from the files {', '.join(names)}")


@requirement("COL-43", seconds=2)
def test_goes_on_from_its_saved_state(collectors: Collectors) -> None:
    """Three collectors in turn. The second one's cost for f is no new best."""
    items, folder, best = numbered(2, f=100.0, g=50.0), collectors.folder(), lowest()
    expected = ExpectedStats(collectors.adapter, items, decay=0.5)

    for resumes, costs in enumerate(
        [{"f": 60.25, "g": 40.0}, {"f": 80.0, "g": 0.5}, {"f": 9.0, "g": 7.0}]
    ):
        opened = collectors.open(
            items, workers=1, decay=0.5, resume_from=folder if resumes else None
        )
        collected = opened.collect(rest=[Cost(costs)])

        collected.assert_whole(opened.corpus.names)
        expected.follow(collected, dict.fromkeys(items, costs), opened.stats())
        best = lowest(best, offered(items, costs, collected.number))
        if collectors.has("best"):
            assert_equal_tables(got=opened.best(), expected=best, when=f"after {resumes} resumes")
        call(opened.collector.save_state, folder)
        opened.make_room()
