"""Exceptions and values that must reach the training loop, and what follows an exception."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from mlconform.checking import Array, NotApplicable, Raised, Violation, case, refuses, requirement
from mlconform.contracts.pipeline.harness.bad_rows import (
    Event,
    Failure,
    InTransit,
    QueueOrPipeError,
    UnloadableError,
    UnpicklableError,
    as_map,
    cannot_pickle,
    struck_by,
)
from mlconform.contracts.pipeline.harness.delivered_items import Item, listed, rows_of
from mlconform.contracts.pipeline.harness.pipelines import Built, Pipelines
from mlconform.contracts.pipeline.harness.probes import on_workers, unchanged
from mlconform.contracts.pipeline.harness.sources import Numbered
from mlconform.contracts.pipeline.recipe import Batch, Filter, Stage


@dataclass(frozen=True)
class KeepsAll:
    event: Event

    def __call__(self, row: Array, data: Array) -> bool:
        return bool(self.event(row, data))


def build(
    pipelines: Pipelines, rows: int, event: Event, where: str, workers: int, *last: Stage
) -> Built:
    """With the event in the "table", the "stream", a "map" or a "filter"."""
    if where in ("table", "stream"):
        source = Numbered(rows, on_read=event).source(where == "stream")
        return pipelines.build(source, *on_workers(workers), *last)
    stage = as_map(event, workers) if where == "map" else Filter(KeepsAll(event), ("row", "data"))
    return pipelines.build(Numbered(rows).table(), stage, *last)


def assert_passes_on(
    pipelines: Pipelines, where: str, kind: type[Exception], workers: int, rows: list[int]
) -> None:
    items: list[Item] = []

    def epoch(failing: list[int], batch: list[Batch]) -> list[Item]:
        start = len(items)
        with build(pipelines, 10, Failure(failing, kind), where, workers, *batch) as built:
            built.iterate().epoch(into=items)
        return items[start:]

    batch = [Batch(4)] if pipelines.has("batch") else []
    for row in rows:
        with contextlib.suppress(Raised):
            got = rows_of(epoch([row], batch if row == 5 else []))
            raise Violation(
                f"{kind.__name__} from the {where} in row {row} of 10: got the rows {listed(got)} "
                "and a normal end, expected an exception"
            )
    if not items:  # Else the rows before the exception have shown that the recipe is valid.
        epoch([], batch)


@requirement(
    "PIPE-08",
    case("table", where="table", kind=ValueError, workers=1),
    case("stream", needs=["stream"], where="stream", kind=ValueError, workers=1),
    case("map", needs=["map"], where="map", kind=ValueError, workers=1),
    case("filter", needs=["filter"], where="filter", kind=ValueError, workers=1),
    case("workers", needs=["parallel"], where="map", kind=ValueError, workers=2),
    case("table-workers", needs=["parallel"], where="table", kind=ValueError, workers=2),
    case(
        "stream-workers", needs=["stream", "parallel"], where="stream", kind=ValueError, workers=2
    ),
    # Python's iteration protocols read these two as the end.
    case("index-error", where="table", kind=IndexError, workers=1),
    case("stop-iteration", needs=["map"], where="map", kind=StopIteration, workers=1),
    case("io-error", where="table", kind=QueueOrPipeError, workers=1),
)
def test_passes_on_an_exception(
    pipelines: Pipelines, where: str, kind: type[Exception], workers: int
) -> None:
    assert_passes_on(pipelines, where, kind, workers, rows=[5, 0, 9])


@requirement(
    "PIPE-08",
    case("stop-iteration-workers", needs=["parallel"], kind=StopIteration),
    case("io-error-workers", needs=["parallel"], kind=QueueOrPipeError),
)
def test_workers_mistake_no_exception(pipelines: Pipelines, kind: type[Exception]) -> None:
    assert_passes_on(pipelines, "map", kind, workers=2, rows=[6])


@requirement(
    "PIPE-36",
    case("result", where="map", event=InTransit(12, sending=cannot_pickle)),
    case("result-unpickling", where="map", event=InTransit(12, arriving=cannot_pickle)),
    case("source-row", where="table", event=InTransit(12, sending=cannot_pickle)),
    case("source-row-unpickling", where="table", event=InTransit(12, arriving=cannot_pickle)),
    case("exception", where="map", event=Failure([12], UnpicklableError)),
    case("exception-unpickling", where="map", event=Failure([12], UnloadableError)),
)
def test_reports_what_cannot_be_sent(pipelines: Pipelines, where: str, event: Event) -> None:
    source = Numbered(24, on_read=event if where == "table" else None).table()
    # The map takes `data` in either case, so that it has to travel.
    operation = as_map(event if where == "map" else unchanged, workers=2)
    when = f"after row 12 in the {where} gave a value that cannot be sent between processes"
    built, items = pipelines.build(source, operation), list[Item]()
    try:
        iteration = built.iterate()
        items += iteration.take(2)  # Workers may take the whole time limit to start.
        while len(items) <= 24 and (item := iteration.read_within(pipelines.overdue, when)):
            items.append(item)
    except Raised:
        if not items:
            pipelines.epoch(Numbered(24).table(), as_map(unchanged, workers=2))
        return
    built.assert_epoch(items, 24, f"{when}, with no error")


def read_past_errors(read: Callable[[], Item | None], most: int) -> list[int | None]:
    """The number of each row, and None for each exception, until the end of the epoch."""
    events: list[int | None] = []
    while len(events) < most:
        try:
            if (item := read()) is None:
                break
            events += item.rows
        except Raised:
            events.append(None)
    return events


@requirement("PIPE-37", case("table", workers=1), case("workers", needs=["parallel"], workers=2))
def test_goes_on_after_exceptions(pipelines: Pipelines, workers: int) -> None:
    failure = Failure(range(9, 80, 7), mended=(mended := pipelines.folder() / "mended"))
    source, maps = struck_by(failure, 100, workers)
    try:
        built = pipelines.build(source, *maps)
    except Raised:
        pipelines.epoch(Numbered(100).table(), *maps)
        raise NotApplicable(
            "It reads the table, and raises, while the pipeline is built."
        ) from None
    with contextlib.suppress(Raised):
        iteration = built.iterate()
        start = read_past_errors(iteration.read, 2)
        when = "after an exception had reached the loop"
        rest = read_past_errors(lambda: iteration.read_within(pipelines.overdue, when), 120)
        assert_goes_on(start + rest, has_ended=len(rest) < 120)
    built.close()
    mended.touch()
    again = built.iterate()
    built.assert_epoch(again.epoch(), 100, when="of a new iterator, once the source was mended")
    refuses(lambda: again.read_within(pipelines.overdue, "after the end of the last epoch"))


def assert_goes_on(events: list[int | None], has_ended: bool) -> None:
    """It may stop at an error, as a generator does, or skip the row, or raise for ever."""
    rows = [row for row in events if row is not None]
    if twice := [row for row, times in Counter(rows).items() if times > 1]:
        raise Violation(f"the rows of a loop that catches errors: got {listed(twice)} twice")
    errors = [at for at, row in enumerate(events) if row is None]
    # Two errors could each have ended one worker's generator.
    skips_errors = len(errors) > 2 and any(row is not None for row in events[errors[2] :])
    if has_ended and skips_errors and 99 not in rows:
        raise Violation(
            f"the last of 100 rows, in a loop that caught {len(errors)} errors and got further "
            f"rows: got row {rows[-1]} and a normal end, expected row 99"
        )
