"""A run that is saved and restored on its way, beside one that is not."""

import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlconform.checking import NotApplicable, Raised, Violation, assert_identical, holds
from mlconform.contracts.pipeline.harness.delivered_items import (
    Item,
    assert_groups,
    rows_of,
)
from mlconform.contracts.pipeline.harness.pipelines import Iteration, Pipelines
from mlconform.contracts.pipeline.harness.scenario_setups import Setup

Reads = list[Item | None]
"""What each read gave. None is the end of an epoch."""

_MOST_READS = 5000


class SaveRefused(Raised):
    pass


def saved(pipelines: Pipelines, iteration: Iteration, seconds: float = 0.03) -> Path:
    time.sleep(seconds)  # So that the prefetch is ahead of what was delivered.
    folder = pipelines.folder()
    try:
        iteration.save(folder)
    except Raised as error:
        raise SaveRefused(str(error)) from error
    return folder


def _rest_after_a_restore(pipelines: Pipelines, setup: Setup, reads: int) -> list[int] | None:
    """The rows that a restored iterator of one epoch delivers, or None if that is refused."""
    try:
        with setup.build(pipelines, 0) as built:
            iteration = built.iterate()
            for _ in range(reads):
                iteration.read()
            folder = saved(pipelines, iteration)
        with setup.build(pipelines, 0) as built:
            (iteration := built.iterate()).load(folder)
            return rows_of(iteration.epoch())
    except Raised:
        return None


def restores_streams(pipelines: Pipelines) -> bool:
    """One that refuses, or always starts again, may leave a stream's position to its user."""
    if not pipelines.has("stream") or pipelines.has("stream_state"):
        return pipelines.has("stream")
    rest = _rest_after_a_restore(pipelines, Setup(20, streamed=True), 5)
    return rest is not None and 0 not in rest


class Resuming:
    """Without the capability `epochs`, each epoch is a new iterator of the same pipeline."""

    def __init__(
        self, pipelines: Pipelines, setup: Setup, epochs: int, pause: float = 0.03
    ) -> None:
        self.epochs, self._pause = epochs, pause
        self._pipelines, self._setup = pipelines, setup
        self._one_iterator = pipelines.has("epochs")

    @functools.cached_property
    def _unbroken(self) -> Reads:
        return self._run([])

    @functools.cached_property
    def _is_repeatable(self) -> bool:
        return holds(lambda: self.assert_same([], catch_up=False))

    def lengths(self) -> list[int]:
        """The items of each epoch."""
        ends = [at for at, item in enumerate(self._unbroken) if item is None]
        return [end - before - 1 for before, end in itertools.pairwise([-1, *ends])]

    def described(self, points: Sequence[int]) -> str:
        def place(reads: int) -> str:
            earlier = self._unbroken[:reads]
            epoch = earlier.count(None)
            if earlier and earlier[-1] is None:
                return f"after the end of epoch {epoch - 1}"
            return f"after {[*earlier[::-1], None].index(None)} item(s) of epoch {epoch}"

        places = " and ".join(place(reads) for reads in points if reads < len(self._unbroken))
        return f"with a restore into a new pipeline {places}"

    def assert_resumes(self, points: Sequence[int]) -> None:
        """`points` are the numbers of reads before each restore."""
        try:
            self.assert_same(points, catch_up=False)
        except Violation:
            if not self._is_repeatable:
                raise NotApplicable(
                    "Two uninterrupted runs with the same seed differ, so a restored run has "
                    "nothing to be compared with."
                ) from None
            if self._one_iterator or None not in self._unbroken[: max(points)]:
                raise
            self.assert_same(points, catch_up=True)

    def assert_same(self, points: Sequence[int], *, catch_up: bool) -> None:
        """With `catch_up`, a new pipeline first reads the finished epochs, to know their number."""
        expected, got = self._unbroken, self._run(points, catch_up)
        when = f"{self.described(points)}, compared with an uninterrupted run"
        seen, due = ([item.rows if item else [] for item in reads] for reads in (got, expected))
        assert_groups(got=seen, expected=due, when=when)
        for column in ("mark", "random"):
            seen_values, due_values = (
                {column: np.array([value for item in reads if item for value in item[column]])}
                for reads in (got, expected)
            )
            assert_identical(got=seen_values, expected=due_values, when=when)

    def _run(self, points: Sequence[int], catch_up: bool = False) -> Reads:
        reads: Reads = []
        folder = None
        for stop in (*points, _MOST_READS):
            # Before the build, since it builds too, and a framework may seed a global generator.
            stays_ended = self._has_ended(reads) and self._stays_ended
            with self._setup.build(self._pipelines, (self._setup.shards or 1) - 1) as built:
                for _ in range(reads.count(None) - stays_ended if catch_up else 0):
                    built.iterate().epoch()
                iteration = built.iterate(self.epochs if self._one_iterator else 1)
                if folder:
                    iteration.load(folder)
                if stays_ended and (item := iteration.read()):
                    reads.append(item)
                elif stays_ended:
                    iteration = built.iterate()
                while len(reads) < stop and reads.count(None) < self.epochs:
                    reads.append(iteration.read())
                    is_last = len(reads) == stop or reads.count(None) == self.epochs
                    if self._has_ended(reads) and not is_last:
                        iteration = built.iterate()
                if reads.count(None) == self.epochs:
                    return reads
                folder = saved(self._pipelines, iteration, self._pause)
        raise Violation(f"{self.epochs} epoch(s) have not ended after {_MOST_READS} reads")

    def _has_ended(self, reads: Reads) -> bool:
        """Whether the iterator that gave the last read has no further epoch."""
        return reads[-1:] == [None] and not self._one_iterator

    @functools.cached_property
    def _stays_ended(self) -> bool:
        """An iterator saved after its end is restored as ended, or as the next epoch.

        Either is sound if a loop can rely on it. So the plainest pipeline decides for all.
        """
        rest = _rest_after_a_restore(self._pipelines, Setup(4), 5)
        if rest is None or (rest and self._pipelines.replays):
            raise NotApplicable("It has no position after the end of an iterator.")
        return not rest
