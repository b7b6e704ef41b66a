"""What a check gets as `ema`: builds models, averages and training runs through the adapter."""

import copy
import dataclasses
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mlconform.adapter import Device
from mlconform.checking.boundary import arrange, call
from mlconform.checking.compare import received
from mlconform.contracts.ema.declared import Decays
from mlconform.contracts.ema.live_model import LiveModel
from mlconform.contracts.ema.loop_oracle import Simulated, simulate
from mlconform.contracts.ema.protocol import Clock, EmaAdapter, Job, Schedule, Tensor, Trained
from mlconform.contracts.ema.subject import Subject
from mlconform.contracts.ema.tensors import draw
from mlconform.errors import ProtocolError
from mlconform_fixtures.trajectories import Trajectory

_RANDOM = Trajectory()


class Ema(ExitStack):
    def __init__(self, adapter: EmaAdapter[Any]) -> None:
        super().__init__()
        self.adapter = adapter
        self.conventions = adapter.conventions

    def model(
        self,
        tensors: Sequence[Tensor],
        device: Device,
        trajectory: Trajectory = _RANDOM,
        still: Collection[str] = (),
    ) -> LiveModel:
        """A model whose tensors follow `trajectory`, except those named in `still`."""
        model = LiveModel(self.adapter, tensors, device, trajectory, still)
        self.callback(arrange, model.native.close)
        return model

    def attach(self, model: LiveModel, schedule: Schedule) -> Subject:
        return Subject(self.adapter, model, schedule)

    def build(self, tensors: Sequence[Tensor], schedule: Schedule, device: Device) -> Subject:
        return self.attach(self.model(tensors, device), schedule)

    def folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def saved(self, subject: Subject) -> Path:
        folder = self.folder()
        subject.save(folder)
        return folder

    def restored(self, original: Subject) -> Subject:
        """Save `original`, and load that into a fresh average of a model with other weights."""
        folder = self.saved(original)
        other = Trajectory(seed=1)
        tensors = [
            dataclasses.replace(t, values=draw(other, 0, t.name, t.values.shape, t.dtype))
            for t in original.model.tensors
        ]
        fresh = self.build(tensors, original.decays.schedule, original.model.device)
        fresh.load(folder)
        fresh.calls, fresh.oracle = original.calls, copy.deepcopy(original.oracle)
        return fresh

    def decays(self, schedule: Schedule) -> Decays:
        return Decays(self.adapter, schedule)

    def simulate(self, job: Job, clock: Clock | None = None) -> Simulated:
        decay_at = self.decays(job.schedule).at
        return simulate(job, self.conventions, decay_at, clock or self.conventions.clock)

    def train(self, job: Job) -> Trained:
        """Run the job. The result's `final` is always set."""
        trained = call(self.adapter.train, dataclasses.replace(job, samples=job.samples.copy()))
        if not isinstance(trained, Trained):
            raise ProtocolError(f"train() returned {trained!r}. Return a Trained.")
        final = trained.live if trained.final is None else trained.final
        return Trained(
            live=received(trained.live, "Trained.live"),
            average=received(trained.average, "Trained.average"),
            final=received(final, "Trained.final"),
        )
