"""The events of one process, and what follows from their order."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from mlconform.contracts.script.observer import events
from mlconform.contracts.script.observer.events import (
    Backward,
    Batch,
    Before,
    Event,
    Pass,
    Reached,
    Update,
)

_Event = TypeVar("_Event", bound=Event)
_ROUTINE = 0.6
"""A call that comes in more than this share of the steps is part of a step."""


def among(found: Iterable[Event], kind: type[_Event]) -> list[_Event]:
    return [event for event in found if isinstance(event, kind)]


@dataclass
class Window:
    """All that leads up to one update of one optimiser. A run's last one may lack the update."""

    events: list[Event] = field(default_factory=list)
    before: Before | None = None
    update: Update | None = None
    first_pass: Pass | None = None
    """The first that trains."""

    @property
    def step(self) -> int:
        return self.update.step if self.update else self.events[-1].step + 1

    @property
    def inputs(self) -> int | None:
        return self.first_pass.inputs if self.first_pass else None


class Trace:
    """It grows with `read_on`. The cached views are for when the process has ended."""

    def __init__(self, path: Path, folders: list[Path]) -> None:
        self.pid, self.events = int(path.name), list[Event]()
        self.steps, self.rank, self.ranks = 0, 0, 1
        self.is_stopped = False
        self._path, self._offset, self._folders = path, 0, folders

    def read_on(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._offset += len(line) + 1
            self._add(*json.loads(line))

    def _add(self, kind: str, fields: dict[str, object]) -> None:
        for name in {"line", "made_at"} & fields.keys():
            for folder in reversed(self._folders):
                fields[name] = str(fields[name]).removeprefix(f"{folder}/")
        event: Event = object.__new__(getattr(events, kind))
        vars(event).update(fields)
        self.events.append(event)
        if isinstance(event, Before):
            self.rank, self.ranks = event.rank, event.ranks
        self.steps = event.step if isinstance(event, Update) else self.steps
        self.is_stopped |= isinstance(event, events.Stopped)

    def of(self, kind: type[_Event]) -> list[_Event]:
        return among(self.events, kind)

    @property
    def first(self) -> Before:
        """What its first update started from."""
        return self.of(Before)[0]

    @functools.cached_property
    def optimizers(self) -> set[int]:
        """Those that update."""
        return {update.optimizer for update in self.of(Update)}

    @functools.cached_property
    def windows(self) -> list[Window]:
        windows = [Window()]
        for event in self.events:
            window = windows[-1]
            window.events.append(event)
            if isinstance(event, Before):
                window.before = event
            elif isinstance(event, Pass) and event.number in self.training:
                window.first_pass = window.first_pass or event
            elif isinstance(event, Update):
                window.update = event
                windows.append(Window())
        return [window for window in windows if window.events]

    @functools.cached_property
    def training(self) -> set[int]:
        """The passes that a gradient has gone back through."""
        found = {event.number for event in self.of(Reached)}
        found |= {event.number for event in self.of(Pass) if event.is_checkpointed}
        last, is_explained = None, False
        for event in self.events:
            if isinstance(event, Pass) and event.has_graph:
                last = event.number
            is_explained |= isinstance(event, Reached)
            if isinstance(event, Backward):
                # An output that is changed in place, or never used, gets no gradient itself.
                found |= {last} if last is not None and not is_explained else set()
                last, is_explained = None, False
        return found

    @functools.cached_property
    def training_passes(self) -> list[Pass]:
        return [event for event in self.of(Pass) if event.number in self.training]

    @functools.cached_property
    def evaluations(self) -> list[Pass]:
        """Passes of a trained model that neither train nor are part of each step.

        A GAN's generator, or a teacher, also runs without gradients, and does not count.
        """
        passes, steps_at = self.of(Pass), defaultdict(set)
        for event in passes:
            steps_at[event.site].add(event.step)
        sites = {event.site for event in self.training_passes}
        names = {name for event in self.training_passes for name in event.evaluators}
        frozen = {event.model for event in self.training_passes if not event.trainable}

        def is_an_evaluation(event: Pass) -> bool:
            is_trained = self.optimizers.intersection(event.optimizers) or event.model in frozen
            if not is_trained or event.site in sites:
                return False
            # Before the first update, a script may run its model only to learn its shapes.
            is_occasional = event.step and len(steps_at[event.site]) <= _ROUTINE * self.steps
            is_switched = not event.has_graph and set(event.modes) == {"0"}
            return bool(is_occasional or is_switched or not names.issuperset(event.evaluators))

        return list(filter(is_an_evaluation, passes))

    @functools.cached_property
    def epochs(self) -> dict[int, list[list[Batch]]]:
        """By loader, those whose batches are trained on. An evaluation may use the same rows."""
        every: dict[int, list[list[Batch]]] = defaultdict(list)
        trained, waiting = set[int](), list[Batch]()
        evaluating = {event.number for event in self.evaluations}
        for event in self.events:
            if isinstance(event, Batch):
                if not event.position or not every[event.loader]:
                    every[event.loader].append([])
                every[event.loader][-1].append(event)
                # A loop may fetch a whole window before it trains, but not a whole epoch.
                waiting = [
                    each for each in waiting if event.position or each.loader != event.loader
                ]
                waiting.append(event)
            elif isinstance(event, Pass) and event.number in evaluating:
                waiting.clear()
            elif isinstance(event, Backward):
                trained.update(map(id, waiting))
                waiting.clear()

        def is_trained_on(epoch: list[Batch]) -> bool:
            return 2 * sum(id(batch) in trained for batch in epoch) >= len(epoch)

        found = {loader: list(filter(is_trained_on, own)) for loader, own in every.items()}
        return {loader: own for loader, own in found.items() if own}
