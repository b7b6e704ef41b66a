"""The checks' side of the boundary: build pipelines, read them, and clean up after them."""

import contextlib
import functools
import inspect
import math
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Self, TypeVar

from mlconform.checking import (
    CheckContext,
    CheckEnded,
    Harness,
    NotApplicable,
    Part,
    ProtocolError,
    Raised,
    Stalled,
    Violation,
    call,
    giving_up_after,
    in_thread,
    require_methods,
)
from mlconform.contracts.pipeline.harness.declarations import declared_lanes
from mlconform.contracts.pipeline.harness.delivered_items import (
    Item,
    assert_groups,
    draws_of,
    groups_of,
)
from mlconform.contracts.pipeline.harness.sources import RANDOM, Numbered
from mlconform.contracts.pipeline.oracles import row_order as oracle
from mlconform.contracts.pipeline.protocol import Pipeline, PipelineAdapter, Reader
from mlconform.contracts.pipeline.recipe import (
    Batch,
    Gate,
    RandomMap,
    Recipe,
    Shuffle,
    Stage,
    Stream,
    Table,
)

_Part = TypeVar("_Part", bound=Part)

# Several times the longest epoch of any check.
_MOST_ITEMS = 5000


class Pipelines(Harness[PipelineAdapter]):
    def __init__(self, adapter: PipelineAdapter, time_limit: float) -> None:
        super().__init__(adapter)
        self.conventions = adapter.conventions
        self.time_limit = time_limit
        self.patience = max(math.ceil(time_limit / 20), 1)
        """Seconds to wait for an event that takes milliseconds unless the target is faulty."""
        self.overdue = math.ceil(time_limit / 6)
        """The same, for an event that a target may notice only when it next polls its workers."""

    @classmethod
    def for_check(cls, context: CheckContext) -> Self:
        return cls(context.adapter, context.time_limit)

    def empty_file(self) -> Path:
        path = self.folder() / "file"
        path.touch()
        return path

    def build(
        self, source: Table | Stream, *stages: Stage, seed: int = 1, timeout: int | None = None
    ) -> "Built":
        timeout = timeout or math.ceil(self.time_limit / 2)
        recipe = Recipe(source=source, stages=stages, seed=seed, timeout=timeout)
        built = Built(self, recipe, self.checked(call(self.adapter.build, recipe), Pipeline))
        self.callback(built.close)
        return built

    def epoch(self, source: Table | Stream, *stages: Stage, seed: int = 1) -> list[Item]:
        """All that a new pipeline's first iterator delivers."""
        with self.build(source, *stages, seed=seed) as built:
            return built.iterate().epoch()

    @functools.cached_property
    def replays(self) -> bool:
        """Whether it has only one epoch, which each new iterator repeats in every respect."""
        if self.has("epochs") or self.conventions.new_iterator == "next-epoch":
            return False
        stages: list[Stage] = [Shuffle()] if self.has("shuffle") else []
        stages += [RandomMap(RANDOM.name)] if self.has("random_map") else []
        with self.build(Numbered(24, (RANDOM,)).table(), *stages) as built:
            first, second = ((groups_of(items), draws_of(items)) for items in built.epochs(2))
        return first == second

    def require_new_epochs(self) -> None:
        if self.replays:
            raise NotApplicable(
                "Each new iterator replays the first, and `epochs` is not declared, so there is no "
                'second epoch. If there should be, declare Conventions(new_iterator="next-epoch").'
            )

    def checked(self, part: _Part, kind: type[Part]) -> _Part:
        if not issubclass(type(part), kind):
            raise ProtocolError(f"It returned a {type(part).__name__}. Return a {kind.__name__}.")
        require_methods(part, self.adapter.capabilities)
        return part


class Built:
    def __init__(self, pipelines: Pipelines, recipe: Recipe, pipeline: Pipeline) -> None:
        self.recipe = recipe
        self._pipelines = pipelines
        self._pipeline = pipeline
        self._iterations: list[Iteration] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def iterate(self, epochs: int = 1) -> "Iteration":
        reader = self._pipelines.checked(call(self._pipeline.iterate, epochs), Reader)
        self._iterations.append(Iteration(self.recipe, reader))
        return self._iterations[-1]

    def epochs(self, count: int) -> Iterator[list[Item]]:
        """In the framework's own way: on one iterator if it can, else on one each."""
        shared = self.iterate(count) if self._pipelines.has("epochs") else None
        for _ in range(count):
            yield (shared or self.iterate()).epoch()

    def update(self, name: str, num_batch: int | None = None, data: object = None) -> None:
        call(self._pipeline.update, name, num_batch, data)

    def due(self, rows: int) -> oracle.Groups:
        """An unshuffled epoch over so many rows."""
        lanes = declared_lanes(self._pipelines.adapter, rows, self.recipe)
        return oracle.in_turn(lanes, self.recipe.find(Batch))

    def assert_epoch(self, items: list[Item], rows: int, when: str) -> None:
        assert_groups(got=groups_of(items), expected=self.due(rows), when=when)

    def drop(self) -> None:
        del self._pipeline

    def close(self) -> None:
        """This judges nothing. It opens the gates first, since a close may wait for them."""
        iterations, self._iterations = self._iterations, []
        if not iterations:
            return
        waiting = [each.pending for each in iterations if each.pending]
        if waiting:
            # The read that waits may hold a lock that the update needs.
            waiting.append(in_thread(self._open_gates))
            if wait(waiting, self._pipelines.patience).not_done:
                return
        else:
            self._open_gates()
        for iteration in iterations:
            with contextlib.suppress(CheckEnded):
                iteration.close()

    def _open_gates(self) -> None:
        for stage in self.recipe.stages:
            if isinstance(stage, Gate):
                with contextlib.suppress(CheckEnded):
                    self.update(stage.name, _MOST_ITEMS)


class Iteration:
    def __init__(self, recipe: Recipe, reader: Reader) -> None:
        self._recipe = recipe
        self._reader: Reader | None = reader
        self._closed = False
        self._errors: list[BaseException] = []
        self.pending: Future[Item | None] | None = None

    @property
    def reader(self) -> Reader:
        assert self._reader is not None
        return self._reader

    def read(self) -> Item | None:
        try:
            delivered = call(self.reader.read)
        except Raised as error:
            self._errors.append(error.__cause__ or error)
            raise
        if delivered is None:
            return None
        item = Item(delivered)
        item.assert_whole(self._recipe)
        return item

    def take(self, count: int) -> list[Item]:
        items = []
        for position in range(count):
            if (item := self.read()) is None:
                raise Violation(f"the epoch ended after {position} of the next {count} item(s)")
            items.append(item)
        return items

    def epoch(self, into: list[Item] | None = None) -> list[Item]:
        """The rest of the current epoch. A list that is given keeps the items before an error."""
        items = [] if into is None else into
        while item := self.read():
            items.append(item)
            if len(items) > _MOST_ITEMS:
                raise Violation(f"the epoch has not ended after {_MOST_ITEMS} items")
        return items

    def try_read(self, seconds: float, skip: int = 0) -> Future[Item | None]:
        """Ask for an item that may not come. Nothing else can be read afterwards."""
        self.pending = in_thread(lambda: [self.read() for _ in range(skip + 1)][-1])
        wait([self.pending], seconds)
        return self.pending

    def read_within(self, seconds: float, when: str) -> Item | None:
        try:
            with giving_up_after(seconds, f"a read {when}"):
                return self.read()
        except Stalled:
            self._closed = True  # Its state is unknown, and a close may hang too.
            raise

    def save(self, folder: Path) -> None:
        call(self.reader.save, folder)

    def load(self, folder: Path) -> None:
        call(self.reader.load, folder)

    def close(self) -> None:
        """Keep the reference, so that only the close itself can have an effect."""
        if self._reader is not None and not self._closed:
            self._closed = True
            while self._errors:
                _release_frames(self._errors.pop())
            call(self._reader.close)

    def drop(self) -> None:
        self._reader = None


def _release_frames(error: BaseException) -> None:
    """They hold the iterator in a cycle, whose collection would stall some later check."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Clearing would end it.
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
