"""Which items a round gets."""

from pathlib import Path

from mlconform.checking import (
    NotApplicable,
    Processes,
    Raised,
    Violation,
    case,
    refuses,
    require,
    requirement,
    while_importing,
)
from mlconform.contracts.collector.harness.collectors import Collectors
from mlconform.contracts.collector.harness.round_results import Collected, listed
from mlconform.contracts.collector.protocol import CollectorAdapter

# A sampler that draws one of two items in every round misses either with a chance of 2**-29.
ROUNDS_TO_SEE_ALL = 30
# A round that was read ahead may still miss an item, and another may be on its way.
ROUNDS_AHEAD = 3


def samples(
    adapter: CollectorAdapter, folder: Path, time_limit: float, sampler: str
) -> list[set[str]]:
    with Collectors(adapter, time_limit, folder) as collectors:
        # Seed 0, which `if seed:` takes for none.
        opened = collectors.open(60, workers=1, round_size=5, seed=0, sampler=sampler)
        return [opened.collect().items for _ in range(3)]


@requirement(
    "COL-08",
    case("default", sampler="default"),
    case("epoch", needs=["epoch"], sampler="epoch"),
    seconds=2,
)
def test_repeats_its_samples(collectors: Collectors, processes: Processes, sampler: str) -> None:
    arguments = collectors.folder(), collectors.time_limit, sampler
    # In another process, where a set of names has another order.
    with processes.open(new_interpreter=True) as child:
        first = samples(collectors.adapter, *arguments)
        child.start(samples, *arguments)
        with while_importing():
            second = child.result()

    require(all(first), "every round delivers a result, but one delivered none")
    for number, (got, expected) in enumerate(zip(second, first, strict=True), 1):
        if got != expected:
            raise Violation(
                f"the items of round {number} in a second process with seed 0: got {listed(got)}, "
                f"but the first process had {listed(expected)}"
            )


def run_a_valid_round(collectors: Collectors) -> None:
    control = collectors.open(1, workers=1)
    control.collect()
    control.make_room()


@requirement(
    "COL-09",
    case("empty", items=0, size=1),
    case("zero", items=3, size=0),
    case("negative", items=3, size=-1),
    shares="valid round",
)
def test_refuses_an_empty_round(collectors: Collectors, items: int, size: int) -> None:
    collectors.once(run_a_valid_round)

    if not refuses(lambda: collectors.open(items, workers=1, round_size=size).collect()):
        raise Violation(f"a corpus of {items} items with a round size of {size}: got no error")


@requirement("COL-10")
def test_refuses_or_caps_a_round_larger_than_the_corpus(collectors: Collectors) -> None:
    deadline = collectors.if_capable("deadline", collectors.overdue + 1)
    control = collectors.open(3, workers=1, deadline=deadline)
    control.collect()
    control.make_room()
    try:
        opened = collectors.open(3, workers=1, round_size=4, deadline=deadline)
    except Raised:
        return

    collected = opened.attempt()

    if deadline and collected.seconds > collectors.overdue:
        raise Violation(
            "a round of size 4 on a corpus of 3 quick items: it returned only after "
            f"{collected.seconds:.1f} s, with a deadline of {deadline:g} s"
        )
    if not collected.error:
        collected.assert_whole(opened.corpus.names)


@requirement("COL-11")
def test_samples_every_item_and_none_twice(collectors: Collectors) -> None:
    opened = collectors.open(15, workers=1, round_size=11, seed=1)
    unseen = set(opened.corpus.names)

    for number in range(ROUNDS_TO_SEE_ALL):
        collected = opened.collect()
        collected.assert_whole(opened.corpus.names)
        unseen -= collected.items
        if not unseen and number >= 3:
            return
    raise Violation(
        f"items that were never sampled in {ROUNDS_TO_SEE_ALL} rounds, each of 11 from 15 items: "
        f"{listed(unseen)}"
    )


def passes(collectors: Collectors, items: int) -> tuple[list[Collected], list[Collected]]:
    """The four rounds of the first pass, and the rounds with results of a second one."""
    opened = collectors.open(items, workers=1, round_size=3, sampler="epoch", seed=1)
    first = [opened.attempt() for _ in range(4)]
    # With a remainder, nothing says where the second pass begins.
    later = [opened.attempt() for _ in range(0 if items % 3 else 5)]
    return first, [each for each in later if each.items][:4]


@requirement("COL-12", case("even", items=12), case("remainder", items=14), shares="passes")
def test_delivers_every_full_batch(collectors: Collectors, items: int) -> None:
    for which, rounds in zip(("first", "second"), collectors.once(passes, items), strict=True):
        seen: set[str] = set()
        for number, collected in enumerate(rounds, 1):
            where = f"batch {number} of the {which} pass"
            if not collected.is_whole:
                raise Violation(
                    f"{items} items make 4 full batches of 3, but {where} is incomplete: "
                    f"{collected}"
                )
            if twice := seen & collected.items:
                raise Violation(f"items that came again in {where}: {listed(twice)}")
            seen |= collected.items


@requirement("COL-42", shares="passes")
def test_shuffles_each_pass_anew(collectors: Collectors) -> None:
    first, second = ([each.items for each in rounds] for rounds in collectors.once(passes, 12))

    if len(second) < len(first):
        raise NotApplicable("The collector does not go through its corpus a second time.")
    if first == second:
        raise Violation("the second pass over 12 items has the 4 batches of the first, in order")


@requirement("COL-13")
def test_recovers_from_an_unreadable_item(collectors: Collectors) -> None:
    opened = collectors.open(4, workers=1)
    opened.collect()
    path, away = opened.corpus.path(opened.corpus.names[1]), collectors.folder() / "away"

    path.rename(away)
    whole = [opened.attempt().is_whole for _ in range(ROUNDS_AHEAD)]
    away.rename(path)

    if all(whole):
        raise NotApplicable("The collector reads each item's file only once.")
    for _ in range(ROUNDS_AHEAD):
        if (collected := opened.attempt()).is_whole:
            return
    raise Violation(
        f"{ROUNDS_AHEAD} rounds after the missing file {path.name} was put back, {collected}"
    )
