"""The suite's side of one rank: it takes notes, and makes things go wrong when they are due."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from mlconform.checking import Arrays, ProtocolError, call, device_names, received, slow_threads
from mlconform.contracts.distributed.harness import killed_saves
from mlconform.contracts.distributed.harness.records import Amendment, Average, Batch, Update
from mlconform.contracts.distributed.job import Job
from mlconform.contracts.distributed.protocol import DistributedAdapter, Trained

FailureKind = Literal["exception", "kill", "sigterm"]


class Failure(NamedTuple):
    """In a forward pass of an update."""

    kind: FailureKind
    rank: int
    update: int
    later_pause: float = 0
    """Seconds that each later forward pass takes, for a framework that acts after a delay."""


class PlantedError(RuntimeError):
    pass


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Updates count from 1, in each run anew."""

    reads_weights: bool = True
    measures_memory: bool = False
    own_settings: Mapping[int, Mapping[str, object]] = field(default_factory=dict)
    """By rank, the fields in which its job differs."""
    overflows: Sequence[int] = ()
    """The updates in which a gradient overflows on the last share of the data."""
    failure: Failure | None = None
    save_watch: killed_saves.Watch | None = None
    killed_after: int | None = None
    """The update after which all ranks are killed."""
    quiet_seconds: float = 0
    """Before that, they wait until the folder has not changed for so long."""


class _Observer:
    def __init__(
        self,
        adapter: DistributedAdapter,
        job: Job,
        folder: Path,
        plan: Plan,
        note: Callable[[object], None],
    ) -> None:
        self._adapter, self._job, self._folder = adapter, job, folder
        self._plan, self._note = plan, note
        self._number, self._update, self._pause = 1, Update(), 0.0

    def __deepcopy__(self, memo: object) -> Self:
        """A framework may copy the model that holds it."""
        return self

    def forward(self, rows: Sequence[int], draw: float) -> bool:
        self._update.batches.append(batch := Batch(tuple(map(int, rows)), float(draw)))
        self._note(batch)
        failure = self._plan.failure
        time.sleep(self._pause)
        if failure and (failure.rank, failure.update) == (self._job.rank, self._number):
            self._plan, self._pause = replace(self._plan, failure=None), failure.later_pause
            if failure.kind == "exception":
                raise PlantedError("The suite has made this rank fail.")
            os.kill(os.getpid(), signal.SIGKILL if failure.kind == "kill" else signal.SIGTERM)
        is_last = self._job.data_rank == self._job.data_ranks - 1
        overflows = is_last and self._number in self._plan.overflows
        self._update.overflowed |= overflows
        return overflows

    def backward(self, gradient: float) -> None:
        self._update.loss_gradients.append(gradient)

    def updated(self, read_weights: Callable[[], Arrays]) -> None:
        plan, update = self._plan, self._update
        if not update.batches:
            raise ProtocolError(
                "It called observer.updated() with no training batch since the last call. Call it "
                "once per update, and give the probe this observer."
            )
        if plan.measures_memory:
            update.held_bytes = self._adapter.held_bytes()
        # A rank that is about to die must not leave the others in the collective of a read.
        if plan.reads_weights and self._number != plan.killed_after:
            update.weights = _weights(read_weights(), self._job, "What read_weights() returned")
        self._note(update)
        if self._number == plan.killed_after:
            killed_saves.wait_for_quiet(self._folder, plan.quiet_seconds)
            os.kill(os.getpid(), signal.SIGKILL)
        if plan.save_watch and plan.save_watch.after_update == self._number:
            killed_saves.watch(plan.save_watch, self._job.rank, self._folder, self._note)
        self._number, self._update = self._number + 1, Update()

    def reported(self, loss: float) -> None:
        self._note(Amendment("loss", float(loss)))

    def averaged(self, loss: float, read_weights: Callable[[], Arrays]) -> None:
        weights = _weights(read_weights(), self._job, "What read_weights() returned")
        self._note(Amendment("average", Average(float(loss), weights)))


def train_as_rank(
    adapter: DistributedAdapter,
    rank: int,
    note: Callable[[object], None],
    job: Job,
    folder: Path,
    plan: Plan,
) -> Trained:
    job = replace(job, rank=rank, **plan.own_settings.get(rank, {}))  # type: ignore[arg-type]
    with slow_threads() if job.async_save else contextlib.nullcontext():
        trained = call(adapter.train, job, folder, _Observer(adapter, job, folder, plan, note))
    if not isinstance(trained, Trained):
        raise ProtocolError(f"train() returned a {type(trained).__name__}. Return a Trained.")
    whole, evaluation = trained.consolidated, trained.evaluation
    return Trained(
        weights=_weights(trained.weights, job, "Trained.weights"),
        devices=device_names(trained.devices, "Trained.devices"),
        evaluation=None if evaluation is None else float(evaluation),
        consolidated=None if whole is None else received(whole, "Trained.consolidated"),
    )


def _weights(found: object, job: Job, source: str) -> Arrays:
    arrays = received(found, source)
    for name, due in job.weights.items():
        if name not in arrays or arrays[name].shape != due.shape:
            got = f"the shape {arrays[name].shape} for" if name in arrays else "no"
            raise ProtocolError(
                f"{source} has {got} {name!r}. Gather each tensor whole, under its name in "
                "job.weights."
            )
    return {name: arrays[name] for name in job.weights}
