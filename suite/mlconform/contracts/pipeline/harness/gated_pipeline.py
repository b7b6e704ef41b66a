"""A gated pipeline beside the model of its gates.

After each gate a map stamps every row with the number of updates begun so far. A row with a stamp
below the update that released it has leaked. That holds under any timing, so the pauses here
only give a leak time to happen.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from mlconform.checking import Raised, Violation, require
from mlconform.contracts.pipeline.harness.delivered_items import (
    Item,
    assert_each_once,
    assert_groups,
    groups_of,
    listed,
)
from mlconform.contracts.pipeline.harness.pipelines import Iteration, Pipelines
from mlconform.contracts.pipeline.harness.probes import Clock, Policy
from mlconform.contracts.pipeline.harness.sources import table
from mlconform.contracts.pipeline.oracles import row_order as oracle
from mlconform.contracts.pipeline.recipe import Batch, Filter, Gate, Map, Shuffle, Stage

GATE = "policy"
_LAST_STEPS_SHOWN = 12


class Gated:
    iteration: Iteration
    models: dict[str, oracle.GateModel]

    def __init__(
        self,
        pipelines: Pipelines,
        rows: int,
        batch: Batch,
        windows: int | Mapping[str, int] = 1,
        *,
        shuffle: Shuffle | None = None,
        keep: Filter | None = None,
        workers: int = 1,
        epochs: int = 1,
        timeout: int | None = None,
        pause: float = 0.01,
        callback_seconds: float = 0.0,
    ) -> None:
        self._windows = {GATE: windows} if isinstance(windows, int) else windows
        self._pause = pause
        self._clock = Clock(pipelines.empty_file())
        self.policies = {name: Policy(self._clock, callback_seconds) for name in self._windows}
        self.sent: dict[str, list[Any]] = {name: [] for name in self._windows}
        stages: list[Stage] = [shuffle] if shuffle else []
        for name, policy in self.policies.items():
            stages.append(Gate(name, self._windows[name], policy.update))
            stages.append(Map((policy.stamp,), _marks(name), workers))
        source = table(rows, *(mark for name in self._windows for mark in _marks(name)))
        stages += [keep, batch] if keep else [batch]
        self.built = pipelines.build(source, *stages, timeout=timeout)
        kept = [row for row in range(rows) if keep.predicate(row)] if keep else None
        self.due = self.built.due(rows) if kept is None else oracle.grouped(kept, batch)
        self._steps: list[str] = []
        self.restart(epochs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.built.close()

    def restart(self, epochs: int = 1) -> None:
        """Go on with a new iterator."""
        now = self._clock.now()
        self.models = {name: oracle.GateModel(size, now) for name, size in self._windows.items()}
        self.delivered = 0
        self._items: list[Item] = []
        self._steps.append("new iterator")
        self.iteration = self.built.iterate(epochs)

    def continue_from(self, other: "Gated", folder: Path) -> None:
        """Restore the position of a pipeline like this one, whose gates have their windows."""
        other.iteration.save(folder)
        self.iteration.load(folder)
        self._items = list(other._items)
        self._steps.append(f"restore after {len(self._items)} batches and their updates")

    @property
    def closed_gates(self) -> list[str]:
        return [name for name, gate in self.models.items() if not gate.has_released(self.delivered)]

    @property
    def has_more(self) -> bool:
        return len(self._items) < len(self.due)

    def pause(self) -> None:
        time.sleep(self._pause)

    def update(self, name: str = GATE, num_batch: int | None = None) -> None:
        self.pause()
        self.built.update(name, num_batch, self.announce(name, num_batch))

    def announce(self, name: str = GATE, num_batch: int | None = None) -> dict[str, Any]:
        """Enter an update in the model, and give the data to send with it."""
        number = self._clock.tick()
        self.models[name].update(number, num_batch)
        self._steps.append(f"update {number} ({name}{f', {num_batch}' if num_batch else ''})")
        self.sent[name].append({"update": number, "loss": 1 / number})
        return dict(self.sent[name][-1])

    def read(self) -> Item | None:
        """A batch that the model has released, or the end of the epoch."""
        require(
            not self.closed_gates,
            "it reads only batches that the gates have released, but it asked for more. Please "
            "report this",
        )
        start = time.monotonic()
        try:
            item = self.iteration.read()
        except Raised as error:
            error.add_note(f"Batch {self.delivered} had been released. {self.history()}")
            raise
        if time.monotonic() - start > 0.8 * self.built.recipe.timeout:
            self._steps.append("a wait as long as the gate's timeout")
        if item is None:
            self._end_epoch()
            return None
        self._assert_released(item)
        self._items.append(item)
        if len(self._items) > len(self.due):
            self._assert_rows()
        self._steps.append("read")
        self.delivered += 1
        return item

    def _assert_released(self, item: Item) -> None:
        for name, gate in self.models.items():
            if min(times := item[_marks(name)[0]], default=0) < gate.earliest(self.delivered):
                raise Violation(
                    f"the rows {listed(item.rows)} passed the gate {name!r} too early: got them "
                    f"after the updates {listed(times)}, expected after update "
                    f"{gate.earliest(self.delivered)}\n{self.history()}"
                )

    def _end_epoch(self) -> None:
        self._assert_rows()
        self._items = []
        self._steps.append("end of epoch")
        for gate in self.models.values():
            gate.next_epoch()

    def _assert_rows(self) -> None:
        got, when = groups_of(self._items), "behind a gate"
        if self.built.recipe.find(Shuffle):
            assert_each_once(got=oracle.flat(got), expected=oracle.flat(self.due), when=when)
        else:
            assert_groups(got=got, expected=self.due, when=when)

    def take(self, batches: int) -> None:
        for _ in range(batches):
            require(
                self.has_more,
                "the epoch has as many batches as the check reads, but it is shorter. Check the "
                "adapter's lanes()",
            )
            self.read()

    def train(self) -> list[Item]:
        """The rest of the epoch, with an update of every gate after every batch."""
        items = []
        while item := self.read():
            items.append(item)
            for name in self._windows:
                self.update(name)
        return items

    def finish(self) -> None:
        """The rest of the epoch, with an update only where a gate is closed."""
        while True:
            for name in self.closed_gates:
                self.update(name)
            if self.read() is None:
                return

    def assert_closed(self) -> None:
        """Ask for an unreleased batch. Without prefetching, a leak shows in no other way.

        It may wait or raise. The iterator is of no use afterwards.
        """
        require(
            self.closed_gates and self.has_more,
            "a gate is closed while the epoch still has rows. Check the adapter's lanes()",
        )
        attempt = self.iteration.try_read(30 * self._pause)
        if attempt.done() and not isinstance(attempt.exception(), Raised):
            got = (
                f"the rows {listed(item.rows)}" if (item := attempt.result()) else "the epoch's end"
            )
            raise Violation(
                f"batch {self.delivered}, which the gate {self.closed_gates[0]!r} has not "
                f"released: got {got}, expected a wait or an exception\n{self.history()}"
            )

    def note(self, step: str) -> None:
        self._steps.append(step)

    def states(self, item: Item, name: str = GATE) -> list[int]:
        return item[_marks(name)[1]]

    def history(self) -> str:
        batch = self.built.recipe.find(Batch)
        earlier = "..., " if len(self._steps) > _LAST_STEPS_SHOWN else ""
        steps = ", ".join(self._steps[-_LAST_STEPS_SHOWN:])
        return (
            f"With {batch} and the gates' num_batch {dict(self._windows)}, "
            f"after these steps: {earlier}{steps}."
        )


def _marks(gate: str) -> tuple[str, str]:
    return f"{gate}_time", f"{gate}_state"
