"""An adapter as the checks see it."""

import copy
import dataclasses
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from mlconform.checking import (
    Arrays,
    CheckContext,
    CheckEnded,
    Device,
    Harness,
    NotOnTheDevice,
    PartsFailed,
    Processes,
    Subprocess,
    assert_close,
    call,
    is_close,
    require,
    require_placement,
    slow_threads,
)
from mlconform.contracts.trainer.harness import adapter_results
from mlconform.contracts.trainer.harness.plots import plotted, weights_plot
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.protocol import (
    Evaluated,
    Metrics,
    Settings,
    Trained,
    TrainerAdapter,
)
from mlconform.contracts.trainer.video import (
    Classified,
    Decoded,
    Sampling,
    VideoBatch,
    VideoJob,
    VideoModel,
)

_Placed = TypeVar("_Placed", Trained, Evaluated, Classified)
_Value = TypeVar("_Value")


class Trainer(Harness[TrainerAdapter]):
    """Each call gets a copy of its job, since a framework may train the arrays in place."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        super().__init__(adapter)
        self.conventions = adapter.conventions
        self.requires_placement = True
        self._outcomes: dict[bytes, Any] = {}

    @classmethod
    def for_check(cls, context: CheckContext) -> Self:
        trainer = cls(context.adapter)
        trainer._outcomes = context.cache.get((cls, id(context.adapter)), lambda: nullcontext({}))
        return trainer

    def once(self, key: object, work: Callable[[], _Value]) -> _Value:
        """What `work` gave for this key in an earlier check of this process, or gives now."""
        name = pickle.dumps((key, self.requires_placement))
        if name not in self._outcomes:
            self._outcomes[name] = work()
        return cast(_Value, self._outcomes[name])

    def check_once(self, key: object, check: Callable[[], None]) -> None:
        """For a check that two requirements have in common."""

        def ending() -> Exception | None:
            try:
                check()
            except (CheckEnded, PartsFailed) as error:
                return error
            return None

        if error := self.once(key, ending):
            raise error

    def train(self, job: Job, folder: Path | None = None) -> Trained:
        """Without a folder, checks that ask for the same job share one run."""
        if folder is None:
            return self.once(job, lambda: self.train(job, self.folder()))
        with slow_threads() if job.async_save else nullcontext():
            return self._trained(self.adapter.train, job, folder)

    def train_configured(
        self, job: Job, folder: Path, files: Sequence[Settings], overrides: Settings
    ) -> Trained:
        return self._trained(self.adapter.train_configured, job, folder, files, overrides)

    def train_recorded(self, job: Job, earlier: Path) -> Trained:
        return self._trained(self.adapter.train_recorded, job, self.folder(), earlier)

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        source = "What checkpoints() returned"
        found = adapter_results.by_step(
            call(self.adapter.checkpoints, copy.deepcopy(job), folder), source
        )
        return {step: adapter_results.weights(each, job, source) for step, each in found.items()}

    def best(self, job: Job, folder: Path) -> Arrays:
        found = call(self.adapter.best, copy.deepcopy(job), folder)
        return adapter_results.weights(found, job, "What best() returned")

    def evaluate(self, job: Job, times: int = 1) -> Evaluated:
        def evaluated() -> Evaluated:
            found = call(self.adapter.evaluate, copy.deepcopy(job), times)
            return self._on(job.device, adapter_results.evaluated(found, job, times))

        return self.once((job, times), evaluated)

    def evaluate_checkpoint(self, job: Job, folder: Path) -> Metrics:
        found = call(self.adapter.evaluate_checkpoint, copy.deepcopy(job), folder)
        return adapter_results.metrics(found, "What evaluate_checkpoint() returned")

    def classify(
        self, model: VideoModel, weights: Arrays, batch: VideoBatch, training: bool, device: Device
    ) -> Classified:
        arguments = copy.deepcopy((model, weights, batch, training, device))
        return self._on(device, adapter_results.classified(call(self.adapter.classify, *arguments)))

    def read_records(self, pattern: str, sampling: Sampling) -> list[Decoded]:
        def read_records() -> list[Decoded]:
            return [
                adapter_results.decoded(each)
                for each in self.adapter.read_records(pattern, sampling)
            ]

        return call(read_records)

    def train_videos(self, job: VideoJob, folder: Path) -> Mapping[int, Arrays]:
        return adapter_results.video_checkpoints(call(self.adapter.train_videos, job, folder))

    def evaluate_videos(self, job: VideoJob, folder: Path) -> Metrics:
        found = call(self.adapter.evaluate_videos, job, folder)
        return adapter_results.metrics(found, "What evaluate_videos() returned")

    def expect(self, job: Job) -> oracle.Run:
        return oracle.train(job, self.conventions)

    def expect_nearest(self, job: Job, got: Arrays) -> oracle.Run:
        """Where the contract allows several runs, the one that ends at `got`, or the declared."""
        # Without a length, a trainer may not know where an epoch ends.
        carrying = dataclasses.replace(self.conventions, short_window="carried")
        # A short micro-batch may count as much as a whole one. TRN-40 is about masked targets.
        weightings = [False, True] if job.accumulate > 1 and job.train.mask.all() else [False]
        runs = [
            oracle.train(job, conventions, by_batch=by_batch)
            for conventions in [self.conventions, carrying][: 1 + job.iterable]
            for by_batch in weightings
        ]
        tolerance = oracle.tolerance(job)
        near = (r for r in runs if is_close(got=got, expected=r.weights[-1], tolerance=tolerance))
        return next(near, runs[0])

    def assert_follows_oracle(self, job: Job, how: str) -> None:
        self.expect(job).require_movement(since=bool(job.warmup))
        got = self.train(job).weights
        expected = self.expect_nearest(job, got).weights

        def on_the_way() -> dict[int, Arrays]:
            stops = () if job.epochs else {job.steps // 3, 2 * job.steps // 3} - {0}
            shorter = {n: self.train(dataclasses.replace(job, steps=n)).weights for n in stops}
            return {0: job.weights, **shorter, job.steps: got}

        with plotted(lambda: weights_plot(on_the_way(), dict(enumerate(expected)))):
            when = f"after {job.steps} update(s) {how}"
            assert_close(got=got, expected=expected[-1], tolerance=oracle.tolerance(job), when=when)

    def assert_same_run(
        self, *, got: Arrays, expected: Job, when: str, folder: Path | None = None
    ) -> None:
        """Compare with the target's own run, so that wrong arithmetic is not blamed twice.

        That run is spared if `got` is what the oracle gives. `folder` is where `got` was trained.
        """
        job, tolerance = expected, oracle.tolerance(expected)
        if not (job.shuffle_buffer or job.dropout):
            due = self.expect_nearest(job, got).weights[-1]
            if is_close(got=got, expected=due, tolerance=tolerance):
                return
        own_folder = folder and self.folder()
        due = self.train(job, own_folder).weights
        is_still = is_close(got=due, expected=job.weights, tolerance=tolerance)
        require(not is_still, "training changes the weights, but train() returned the initial ones")

        def by_step(last: Arrays, place: Path | None) -> dict[int, Arrays]:
            saved = self.checkpoints(job, place) if place else {}
            return {0: job.weights, **saved, job.steps: last}

        with plotted(lambda: weights_plot(by_step(got, folder), by_step(due, own_folder))):
            when = f"at step {job.steps} {when}"
            assert_close(got=got, expected=due, tolerance=tolerance, when=when)

    def _trained(self, method: Callable[..., Trained], job: Job, *arguments: object) -> Trained:
        found = call(method, copy.deepcopy(job), *arguments)
        return self._on(job.device, adapter_results.trained(found, job))

    def _on(self, device: Device, result: _Placed) -> _Placed:
        if self.requires_placement:
            require_placement(result.devices, device)
        return result


def second_process(
    processes: Processes, device: Device, *, new_interpreter: bool = False
) -> AbstractContextManager[Subprocess]:
    if device == "tpu":
        raise NotOnTheDevice("This check takes a second process, and a TPU serves only one.")
    return processes.open(new_interpreter=new_interpreter)


def train_once(adapter: TrainerAdapter, job: Job, folder: Path) -> Trained:
    """What a child process is asked to do."""
    with Trainer(adapter) as trainer, slow_threads(holds=False):
        return trainer.train(job, folder)
