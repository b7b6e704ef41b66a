"""Which rows come out, in what order and in what batches."""

import functools
import itertools
import time

import numpy as np
from hypothesis import strategies as st

from mlconform.checking import (
    Array,
    ForAll,
    NotApplicable,
    Raised,
    Violation,
    assert_identical,
    case,
    received,
    refuses,
    requirement,
)
from mlconform.contracts.pipeline.harness.bad_rows import AtRow, struck_by
from mlconform.contracts.pipeline.harness.delivered_items import (
    Item,
    assert_each_once,
    assert_groups,
    groups_of,
    rows_of,
)
from mlconform.contracts.pipeline.harness.pipelines import Pipelines
from mlconform.contracts.pipeline.harness.probes import on_workers
from mlconform.contracts.pipeline.harness.sources import LONG, NUMBER, Numbered, table
from mlconform.contracts.pipeline.recipe import Batch, Column, Filter, Shuffle, Skip, Stage, Table


@requirement(
    "PIPE-01",
    case("table", streamed=False, workers=1),
    case("stream", needs=["stream"], streamed=True, workers=1),
    case("stream-workers", needs=["stream", "parallel"], streamed=True, workers=2),
)
def test_delivers_every_row_once(pipelines: Pipelines, streamed: bool, workers: int) -> None:
    for rows in (2, 1, 1031) if workers == 1 else (1, 1031):
        with pipelines.build(Numbered(rows).source(streamed), *on_workers(workers)) as built:
            built.assert_epoch(built.iterate().epoch(), rows, when=f"of {rows} rows")


@requirement(
    "PIPE-01",
    case("skip", needs=["skip"], rows=20, count=3, epochs=2),
    case("skip-chunks", needs=["skip"], rows=LONG, count=LONG - 70, epochs=1),
)
def test_skips_only_the_first_rows(
    pipelines: Pipelines, rows: int, count: int, epochs: int
) -> None:
    due = [[row] for row in range(count, rows)]
    for epoch, items in enumerate(pipelines.build(table(rows), Skip(count)).epochs(epochs)):
        when = f"of {rows} rows after skipping {count}, in epoch {epoch}"
        assert_groups(got=groups_of(items), expected=due, when=when)


@requirement(
    "PIPE-01",
    case("pauses", workers=1),
    case("pauses-workers", needs=["parallel"], workers=2),
    seconds=7,
)
def test_loses_no_row_to_a_pause(pipelines: Pipelines, for_all: ForAll, workers: int) -> None:
    # Longer than the timeouts that queues usually have.
    seconds = pipelines.time_limit / 3 if for_all.thorough else pipelines.patience + 0.5
    waiting = pipelines.build(table(300), *on_workers(workers))
    iteration = waiting.iterate()
    items = iteration.take(1)
    # The loop spends its pause on the other pipeline, so that the check waits only once.
    source, maps = struck_by(AtRow(59, functools.partial(time.sleep, seconds)), 60, workers)
    slow = pipelines.build(source, *maps)
    slow.assert_epoch(slow.iterate().epoch(), 60, f"when the last row took {seconds:g} s")
    when = f"when the loop paused for {seconds:g} s after one row"
    waiting.assert_epoch(iteration.epoch(into=items), 300, when)


def is_odd(row: Array) -> bool:
    return bool(row % 2)


@requirement("PIPE-01", case("filter", needs=["filter"]))
def test_delivers_every_row_that_a_filter_keeps(pipelines: Pipelines) -> None:
    items = pipelines.epoch(table(10), Filter(is_odd, ("row",)))
    assert_groups(got=groups_of(items), expected=[[1], [3], [5], [7], [9]], when="of the odd rows")


def assert_batches(
    pipelines: Pipelines, rows: int, batch: Batch, streamed: bool, workers: int
) -> None:
    with pipelines.build(Numbered(rows).source(streamed), *on_workers(workers), batch) as built:
        built.assert_epoch(built.iterate().epoch(), rows, when=f"of {rows} rows with {batch}")


@requirement(
    "PIPE-03", case("table", streamed=False), case("stream", needs=["stream"], streamed=True)
)
def test_makes_batches(pipelines: Pipelines, for_all: ForAll, streamed: bool) -> None:
    def check(rows: int, batch: Batch) -> None:
        assert_batches(pipelines, rows, batch, streamed, workers=1)

    for rows, drop_remainder in itertools.product((3, 4, 5, 8), (False, True)):
        check(rows, Batch(4, drop_remainder))
    batches = st.builds(Batch, st.integers(1, 40), st.booleans())
    for_all(check, rows=st.integers(1, 100), batch=batches)


@requirement(
    "PIPE-03",
    case("workers", needs=["parallel"], streamed=False),
    case("stream-workers", needs=["stream", "parallel"], streamed=True),
)
def test_makes_batches_on_workers(pipelines: Pipelines, streamed: bool) -> None:
    for drop_remainder in (False, True):
        assert_batches(pipelines, 23, Batch(4, drop_remainder), streamed, workers=2)


@requirement(
    "PIPE-07",
    case("table", streamed=False, workers=1),
    case("stream", needs=["stream"], streamed=True, workers=1),
    case("workers", needs=["parallel"], streamed=False, workers=2),
)
def test_new_iterator_starts_over(pipelines: Pipelines, streamed: bool, workers: int) -> None:
    built = pipelines.build(Numbered(200).source(streamed), *on_workers(workers))
    built.iterate().epoch()
    abandoned = built.iterate()
    first = abandoned.read()
    if first is None or first.rows != built.due(200)[0]:
        got = f"row {first.rows[0]}" if first else "the end"
        raise Violation(f"the first item after a finished epoch: got {got}, expected row 0")
    abandoned.take(2)
    abandoned.close()
    built.assert_epoch(built.iterate().epoch(), 200, when="after an iterator was closed mid-epoch")


@requirement(
    "PIPE-07",
    case("epochs", needs=["epochs"], streamed=False, workers=1),
    case("stream-workers", needs=["stream", "parallel"], streamed=True, workers=2),
)
def test_each_epoch_starts_over(pipelines: Pipelines, streamed: bool, workers: int) -> None:
    built = pipelines.build(Numbered(7).source(streamed), *on_workers(workers))
    for number, items in enumerate(built.epochs(3)):
        built.assert_epoch(items, 7, when=f"of epoch {number}")


@requirement(
    "PIPE-07",
    case("empty-table", streamed=False),
    case("empty-stream", needs=["stream"], streamed=True),
)
def test_empty_source_ends_at_once(pipelines: Pipelines, streamed: bool) -> None:
    variants: list[list[Stage]] = [[]]
    variants += [[Batch(4)]] if pipelines.has("batch") else []
    variants += [[*on_workers(2)]] if pipelines.has("parallel") else []
    for stages in variants:
        try:
            built = pipelines.build(Numbered(0).source(streamed), *stages)
            iteration = built.iterate()
        except Raised:
            pipelines.epoch(Numbered(1).source(streamed), *stages)
            raise NotApplicable("It refuses an empty source before any read.") from None
        built.assert_epoch(iteration.epoch(), 0, when="of an empty source")


@requirement(
    "PIPE-09",
    case("rows", stages=[]),
    case("batches", needs=["batch"], stages=[Batch(4)]),
    case("workers", needs=["batch", "parallel"], stages=[*on_workers(2), Batch(4)]),
)
def test_leaves_delivered_items_alone(pipelines: Pipelines, stages: list[Stage]) -> None:
    # Enough of them for any ring of buffers to come round.
    items: list[Item] = []
    with pipelines.build(Numbered(600, width=64).table(), *stages) as built:
        for epoch in built.epochs(2):
            items += epoch
    for position, item in enumerate(items):
        assert_identical(
            got=received(item.uncopied, "what read() returned"),
            expected=item.columns,
            when=f"of item {position}, after {len(items) - position - 1} more were read",
        )


@requirement(
    "PIPE-10",
    case("plain", stages=[]),
    case("batches", needs=["batch"], stages=[Batch(3)]),
    case("shuffle", needs=["shuffle"], stages=[Shuffle(8)]),
    case("workers", needs=["parallel"], stages=on_workers(2)),
)
def test_two_pipelines_are_independent(pipelines: Pipelines, stages: list[Stage]) -> None:
    sources = [Numbered(90, first=1000), Numbered(60, first=2000)]
    iterations = [pipelines.build(rows.table(), *stages).iterate() for rows in sources]
    # So that both have work in flight.
    items = [iteration.take(1) for iteration in iterations]
    time.sleep(0.02)
    for turn in [0, 1, 1, 0, 0] * 5:
        items[turn] += filter(None, [iterations[turn].read()])
    for rows, iteration, got in reversed(list(zip(sources, iterations, items, strict=True))):
        together = rows_of(got + iteration.epoch())
        # What it does wrong even when alone is for other requirements to report.
        if sorted(together) != list(range(rows.first, rows.first + len(rows))):
            alone = rows_of(pipelines.epoch(rows.table(), *stages))
            when = "while another pipeline was being read"
            assert_each_once(got=together, expected=alone, when=when)


@requirement(
    "PIPE-14",
    case("ragged", odd=np.zeros(2, np.float32)),
    # This one broadcasts, so that no copy raises by luck.
    case("broadcast", odd=np.zeros(1, np.float32)),
)
def test_refuses_ragged_rows(pipelines: Pipelines, odd: Array) -> None:
    columns = (NUMBER, Column("values", "float32", (None,)))
    rows = [(np.array(number, np.int64), np.zeros(3, np.float32)) for number in range(8)]
    pipelines.epoch(Table(columns, list(rows)), Batch(4))
    rows[6] = (rows[6][0], odd)

    if not refuses(lambda: pipelines.epoch(Table(columns, rows), Batch(4))):
        raise Violation(f"a row of shape {odd.shape} in a batch of rows of shape (3,): no error")


@requirement("PIPE-14", case("zero", size=0), case("negative", size=-1))
def test_refuses_a_batch_size_below_one(pipelines: Pipelines, size: int) -> None:
    def first_item(size: int) -> None:
        pipelines.build(table(8), Batch(size)).iterate().read()

    first_item(1)

    if not refuses(lambda: first_item(size)):
        raise Violation(f"a batch size of {size}: no error")
