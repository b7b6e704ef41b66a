"""Shuffles and shards."""

from collections import Counter

from mlconform.checking import Violation, case, requirement
from mlconform.contracts.pipeline.harness.delivered_items import (
    assert_each_once,
    assert_groups,
    groups_of,
    listed,
    rows_of,
)
from mlconform.contracts.pipeline.harness.pipelines import Pipelines
from mlconform.contracts.pipeline.harness.probes import on_workers
from mlconform.contracts.pipeline.harness.sources import LONG, table
from mlconform.contracts.pipeline.oracles.row_order import flat
from mlconform.contracts.pipeline.protocol import UnevenShards
from mlconform.contracts.pipeline.recipe import Shard, Shuffle, Stage

ROWS = 100


@requirement(
    "PIPE-04",
    case("buffer", buffers=[2, 16]),
    case("large-buffer", buffers=[ROWS, 1000]),
    case("whole", buffers=[None]),
)
def test_shuffle_is_a_real_permutation(pipelines: Pipelines, buffers: list[int | None]) -> None:
    for buffer in buffers:
        reach = (pipelines.conventions.shuffle == "buffer" and buffer) or ROWS
        when = f"with {Shuffle(buffer)}"
        orders = []
        for seed in range(1, 5):
            order = rows_of(pipelines.epoch(table(ROWS), Shuffle(buffer), seed=seed))
            assert_each_once(got=order, expected=range(ROWS), when=when)
            for position, row in enumerate(order):
                if row >= position + reach:
                    raise Violation(
                        f"item {position} {when}: got row {row}, but only rows below "
                        f"{position + reach} can have entered the shuffle buffer"
                    )
            orders.append(order)
        assert_mixed(orders, reach, when)


@requirement("PIPE-04", case("long"))
def test_whole_shuffle_crosses_chunks(pipelines: Pipelines) -> None:
    order = rows_of(pipelines.epoch(table(LONG), Shuffle()))
    when = f"with a whole shuffle of {LONG} rows"
    assert_each_once(got=order, expected=range(LONG), when=when)
    if (span := max(order[:200]) - min(order[:200])) < 0.75 * LONG:
        raise Violation(
            f"the first 200 rows {when}: got all from one stretch of {span + 1} rows, expected "
            "them from the whole table"
        )


def assert_mixed(orders: list[list[int]], reach: int, when: str) -> None:
    """A fair shuffle fails each of these less than once in a billion times."""
    if all(order == orders[0] for order in orders):
        raise Violation(f"the order {when}: got {listed(orders[0])} for each of 4 seeds")
    # Even a buffer of 2 parts a row from its successor half of the time.
    together = sum(order[at] + 1 == order[at + 1] for order in orders for at in range(ROWS - 1))
    if together > 0.75 * len(orders) * ROWS:
        raise Violation(f"the order {when}: got {listed(orders[0])}, expected it to be mixed")
    lead = max(row - position for order in orders for position, row in enumerate(order))
    if lead < min(reach, ROWS) // 2:
        raise Violation(
            f"the furthest that a row moved forward {when}: got {lead} places, "
            f"expected up to {min(reach, ROWS) - 1}"
        )


@requirement(
    "PIPE-05",
    case("buffer", stages=[Shuffle(16)], repeated=[0, 58]),
    case("whole", stages=[Shuffle()], repeated=[0, 58]),
    case("shards", needs=["shard"], stages=[Shard(2, 1), Shuffle()], repeated=[0, 58]),
    case("workers", needs=["parallel"], stages=[Shuffle(16), *on_workers(2)], repeated=[0]),
)
def test_shuffle_follows_the_seed(
    pipelines: Pipelines, stages: list[Stage], repeated: list[int]
) -> None:
    def two_epochs(seed: int) -> list[list[int]]:
        with pipelines.build(table(ROWS), *stages, seed=seed) as built:
            return [group for items in built.epochs(2) for group in groups_of(items)]

    # 0 is the seed that `if seed:` loses.
    firsts = {seed: two_epochs(seed) for seed in (0, 58)}
    for seed in repeated:
        when = f"of a second run with seed {seed}"
        assert_groups(got=two_epochs(seed), expected=firsts[seed], when=when)
    if firsts[0] == firsts[58]:
        raise Violation(
            f"the order with the seeds 0 and 58: got {listed(flat(firsts[0]))} for both, expected "
            "two orders"
        )


@requirement(
    "PIPE-35",
    case("buffer", stages=[Shuffle(16)]),
    case("whole", stages=[Shuffle()]),
    case("shards", needs=["shard"], stages=[Shard(2, 1), Shuffle()]),
    case("workers", needs=["parallel"], stages=[Shuffle(16), *on_workers(2)]),
)
def test_each_epoch_has_its_own_order(pipelines: Pipelines, stages: list[Stage]) -> None:
    pipelines.require_new_epochs()
    with pipelines.build(table(48), *stages) as built:
        orders = [rows_of(items) for items in built.epochs(3)]
    for epoch, order in enumerate(orders):
        if (earlier := orders.index(order)) < epoch:
            raise Violation(
                f"the order of epoch {epoch}: got {listed(order)} as in epoch {earlier}, expected "
                "a new one"
            )


@requirement(
    "PIPE-32",
    case("even", sizes=[(12, 3), (5, 1)], stages=[]),
    case("uneven", sizes=[(10, 3), (11, 4), (2, 3)], stages=[]),
    case("shuffled", needs=["shuffle"], sizes=[(60, 3), (41, 2)], stages=[Shuffle()]),
    case("workers", needs=["parallel"], sizes=[(12, 2)], stages=on_workers(2)),
)
def test_shards_are_disjoint_and_complete(
    pipelines: Pipelines, sizes: list[tuple[int, int]], stages: list[Stage]
) -> None:
    policy = pipelines.conventions.uneven_shards
    for rows, count in sizes:
        if rows < count and policy != "padded":
            continue  # An empty shard, which may be refused like any empty source.
        ranks = []
        for index in range(count):
            with pipelines.build(table(rows), Shard(count, index), *stages) as built:
                ranks.append([rows_of(items) for items in built.epochs(2)])
        for epoch, shards in enumerate(zip(*ranks, strict=True)):
            when = f"of {rows} rows in {count} shards, in epoch {epoch}"
            assert_partition(list(shards), rows, policy, when)


def assert_partition(shards: list[list[int]], rows: int, policy: UnevenShards, when: str) -> None:
    together, sizes = flat(shards), [len(shard) for shard in shards]
    if policy == "kept":
        assert_each_once(got=together, expected=range(rows), when=when)
        return
    size = -(-rows // len(shards)) if policy == "padded" else rows // len(shards)
    if set(sizes) != {size}:
        raise Violation(f"the sizes {when}, {policy}: got {sizes}, expected {size} each")
    if policy == "padded":
        assert_each_once(got=list(set(together)), expected=range(rows), when=when)
    elif twice := [row for row, times in Counter(together).items() if times > 1]:
        raise Violation(f"the rows {when}: got {listed(twice)} more than once")
