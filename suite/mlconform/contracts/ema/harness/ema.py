"""What a check gets as `ema`: builds models, averages and training runs through the adapter."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mlconform.checking import (
    Arrays,
    Device,
    Harness,
    ProtocolError,
    arrange,
    call,
    device_names,
    is_close,
    received,
)
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.declarations import Decays
from mlconform.contracts.ema.harness.live_model import LiveModel
from mlconform.contracts.ema.harness.model_tensors import draw, representable
from mlconform.contracts.ema.oracles.training_loop import Simulated, simulate
from mlconform.contracts.ema.protocol import (
    Clock,
    EmaAdapter,
    Job,
    Schedule,
    Tensor,
    Trained,
    Wrapper,
)
from mlconform_fixtures.trajectories import Trajectory

_RANDOM = Trajectory()


class Ema(Harness[EmaAdapter[Any]]):
    def __init__(self, adapter: EmaAdapter[Any]) -> None:
        super().__init__(adapter)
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

    def attach(self, model: LiveModel, schedule: Schedule, plain: Sequence[Tensor] = ()) -> Subject:
        """`plain` is the model without the feature under test.

        A wrong value is then held against that feature only if the plain model does not get the
        same one. A wrong recurrence is EMA-01's to report, not that of every other check.
        """
        is_general_fault = functools.partial(self._plain_is_as_wrong, plain) if plain else None
        return Subject(self.adapter, model, schedule, is_general_fault)

    def build(
        self,
        tensors: Sequence[Tensor],
        schedule: Schedule,
        device: Device,
        plain: Sequence[Tensor] = (),
        wrapper: Wrapper | None = None,
    ) -> Subject:
        model = self.model(tensors, device)
        if wrapper:
            model.wrap(wrapper)
        return self.attach(model, schedule, plain)

    def _plain_is_as_wrong(
        self, plain: Sequence[Tensor], subject: Subject, name: str, average: Arrays
    ) -> bool:
        if not any(tensor.name == name for tensor in plain):
            return False
        twin = self._replayed(subject, plain)
        twins = twin.read()
        if name not in average or name not in twins:
            return name not in average and name not in twins
        due, tolerance = {name: twin.oracle.expected[name]}, {name: twin.oracle.tolerance(name)}
        return not is_close(got=twins, expected=due, tolerance=tolerance) and is_close(
            got={name: average[name].real},
            expected={name: twins[name]},
            tolerance={name: tolerance[name] + subject.oracle.tolerance(name)},
        )

    def _replayed(self, subject: Subject, tensors: Sequence[Tensor]) -> Subject:
        """A fresh average of `tensors`, taken alone through all that `subject` has been through."""

        def converted(values: Arrays) -> Arrays:
            return {t.name: representable(values[t.name].real, t.dtype) for t in tensors}

        start = converted(subject.start)
        tensors = [dataclasses.replace(tensor, values=start[tensor.name]) for tensor in tensors]
        twin = self.build(tensors, subject.decays.schedule, subject.model.device)
        for event in subject.history:
            if isinstance(event, int):
                twin.jump(event)
            else:
                twin.update(converted(event))
        return twin

    def saved(self, subject: Subject) -> Path:
        folder = self.folder()
        subject.save(folder)
        return folder

    def restored(self, original: Subject) -> Subject:
        """Save `original`, and load that into a fresh average of a model with other weights."""
        folder = self.saved(original)
        fresh = self.stranger(original)
        fresh.load(folder)
        fresh.take_the_place_of(original)
        return fresh

    def stranger(self, original: Subject, wrapper: Wrapper | None = None) -> Subject:
        """A fresh average of a model like that of `original`, with other weights."""
        other = Trajectory(seed=1)
        tensors = [
            dataclasses.replace(
                t, values=draw(other, 0, t.tied_to or t.name, t.values.shape, t.dtype)
            )
            for t in original.model.tensors
        ]
        return self.build(tensors, original.decays.schedule, original.model.device, wrapper=wrapper)

    def decays(self, schedule: Schedule) -> Decays:
        return Decays(self.adapter, schedule)

    def simulate(self, job: Job, clock: Clock | None = None) -> Simulated:
        decay_at = self.decays(job.schedule).at
        return simulate(job, self.conventions, decay_at, clock or self.conventions.clock)

    def train(self, job: Job) -> Trained:
        """Run the job. The result's `final` and `validated` are always set."""
        trained = call(self.adapter.train, dataclasses.replace(job, samples=job.samples.copy()))
        if not isinstance(trained, Trained):
            raise ProtocolError(f"train() returned {trained!r}. Return a Trained.")
        if (found := device_names(trained.devices, "Trained.devices")) != {job.device}:
            raise ProtocolError(f"train() was asked for the {job.device}, and ran on {found}.")
        final = trained.live if trained.final is None else trained.final
        if job.validate and trained.validated is None:
            raise ProtocolError("train() was asked to validate. Set `Trained.validated`.")
        return Trained(
            live=received(trained.live, "Trained.live"),
            average=received(trained.average, "Trained.average"),
            final=received(final, "Trained.final"),
            validated=received(trained.validated or {}, "Trained.validated"),
        )
