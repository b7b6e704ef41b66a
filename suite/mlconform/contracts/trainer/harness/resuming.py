"""Stop a run and start it again, and find out which checkpoint it resumed from."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlconform.checking import Arrays, Device, Violation, assert_identical, is_close, require
from mlconform.contracts.trainer.harness.problems import (
    full_batches,
    labelled,
    token_weights,
    weights,
)
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.protocol import Trained

LARGE_FILE = 64 * 1024
"""Of the files of a `large` job, only those with weights have so many bytes."""


def large(device: Device, **changes: Any) -> Job:
    """A quarter of a megabyte of weights."""
    return full_batches(device, features=320, classes=200, rate=4.0, **changes)


def restarted(job: Job, **changes: Any) -> Job:
    """With initial weights that show in the result, unless a checkpoint replaces them."""
    other = token_weights(7) if job.model == "tokens" else weights(7, job.features, job.classes)
    return dataclasses.replace(job, weights=other, **changes)


def relabelled(job: Job, **changes: Any) -> Job:
    """Restarted with the opposite labels, so that an update which is made again shows."""
    return restarted(job, train=labelled(job.train.inputs, 1 - job.train.labels), **changes)


def legs(job: Job, stops: Sequence[int]) -> list[Job]:
    """The jobs of a run that ends at each of `stops`, and is started again."""
    jobs = [*(dataclasses.replace(job, steps=steps, epochs=None) for steps in stops), job]
    return [jobs[0], *map(restarted, jobs[1:])]


def in_legs(trainer: Trainer, job: Job, stops: Sequence[int] = ()) -> tuple[Trained, Path]:
    folder = trainer.folder()
    *_, last = (trainer.train(leg, folder) for leg in legs(job, stops))
    return last, folder


def assert_resumes(trainer: Trainer, job: Job, stops: Sequence[int], how: str = "") -> None:
    trained, folder = in_legs(trainer, job, stops)
    at = " and ".join(map(str, stops))
    when = f"when resumed at step {at}{how}, compared with an uninterrupted run"
    trainer.assert_same_run(got=trained.weights, expected=job, when=when, folder=folder)


def assert_final_step_saved(trainer: Trainer, job: Job, trained: Trained, folder: Path) -> None:
    saved = trainer.checkpoints(job, folder)
    if job.steps not in saved:
        raise Violation(
            f"checkpoints after {job.steps} steps, saving every {job.save_every}: "
            f"got {list(saved)}, expected one of step {job.steps}"
        )
    when = f"in the checkpoint of step {job.steps}, compared with the final weights"
    assert_identical(got=saved[job.steps], expected=trained.weights, when=when)


def resumed_step(trainer: Trainer, job: Job, folder: Path, when: str) -> int:
    """`job` has full batches and plain SGD, and ran in the folder. 0 is a start from nothing.

    The next run is given other labels and other initial weights. Its result then differs for each
    step that it could have started at, and for weights of one step with the count of another. A
    checkpoint may hold batches that were read ahead, and then looks like one of a later step.
    """
    second = relabelled(job, steps=job.steps + max(2, job.save_every or 0))
    unbroken = trainer.expect(dataclasses.replace(job, steps=second.steps)).weights
    steps, starts = zip((0, second.weights), *enumerate(unbroken), strict=True)
    paths = [trainer.expect(dataclasses.replace(second, weights=at)).weights for at in starts]

    def same(one: Arrays, other: Arrays) -> bool:
        return is_close(got=one, expected=other, tolerance=oracle.tolerance(second))

    sound = [path[second.steps - step] for step, path in zip(steps, paths, strict=True)]
    distinct = not any(itertools.starmap(same, itertools.combinations(sound, 2)))
    require(distinct, "resuming from each checkpoint gives different final weights")

    got = trainer.train(second, folder).weights
    for step, due in zip(steps, sound, strict=True):
        if same(got, due):
            return min(step, job.steps)
    for step, path in zip(steps, paths, strict=True):
        for updates, due in enumerate(path):
            if same(got, due):
                origin = f"the weights of step {step}" if step else "the initial weights"
                raise Violation(
                    f"{when}, the run to step {second.steps} made {updates} update(s) from "
                    f"{origin}, expected {second.steps - step}"
                )
    raise Violation(f"{when}, the run resumed from weights that match no step of the earlier run")
