"""The checkpoint with the lowest validation loss."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlconform.checking import (
    Device,
    NotApplicable,
    Raised,
    Violation,
    assert_close,
    case,
    holds,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.trainer.harness.metric_comparisons import assert_metrics, picked
from mlconform.contracts.trainer.harness.problems import labelled, overfitting, with_nan
from mlconform.contracts.trainer.harness.resuming import assert_final_step_saved, in_legs, legs
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import probe_models
from mlconform.contracts.trainer.oracles import training as oracle

BEST = 3


def keeping_the_best(trainer: Trainer, device: Device, **changes: Any) -> Job:
    keep = 2 if trainer.has("rotation") else None
    job = overfitting(device, steps=8, save_every=1, evaluate_every=1, keep=keep, keep_best=True)
    return dataclasses.replace(job, **changes)


def assert_best(trainer: Trainer, job: Job, folder: Path, best: int, how: str = "") -> None:
    weights = trainer.expect(job).weights
    losses = [probe_models.loss(each, job.validation) for each in weights[1:]]
    require(np.argmin(losses) + 1 == best, f"step {best} has the lowest validation loss")
    assert_close(
        got=trainer.best(job, folder),
        expected=weights[best],
        tolerance=oracle.tolerance(job),
        when=f"of the best checkpoint, where step {best} of {job.steps} has the lowest loss{how}",
    )


@requirement(
    "TRN-41",
    case("one-run", stops=[], changes={"steps": 6}),
    case("resumed-after-the-best", stops=[5], changes={"steps": 6}),
    case("resumed-at-the-best", stops=[3], changes={"steps": 5}),
    case("resumed-before-the-best", stops=[2], changes={"steps": 5}),
    case("keep-one", needs=["rotation"], stops=[], changes={"steps": 5, "keep": 1}),
    seconds=2,
)
def test_keeps_the_best_and_the_newest(
    trainer: Trainer, device: Device, stops: list[int], changes: dict[str, Any]
) -> None:
    job = keeping_the_best(trainer, device, **changes)

    trained, folder = in_legs(trainer, job, stops)

    assert_best(trainer, job, folder, BEST)
    assert_final_step_saved(trainer, job, trained, folder)


@requirement("TRN-41", case("up-and-down"))
def test_a_score_must_beat_the_best_and_not_the_last(trainer: Trainer, device: Device) -> None:
    # At this rate each update overshoots, so every second score is better than the one before.
    job = keeping_the_best(trainer, device, steps=5, rate=4.5)
    job = dataclasses.replace(job, train=job.validation, validation=job.train)
    losses = [probe_models.loss(each, job.validation) for each in trainer.expect(job).weights]
    require(losses[3] < losses[2] and losses[5] < losses[4], "the loss goes up and down")

    _, folder = in_legs(trainer, job, [2, 3])

    assert_best(trainer, job, folder, 1, ", in a run that was resumed at steps 2 and 3")


@requirement("TRN-41", case("best-at-the-end"))
def test_the_best_gives_its_score(trainer: Trainer, device: Device) -> None:
    job = keeping_the_best(trainer, device, steps=BEST)
    trained, folder = in_legs(trainer, job)
    scores = [picked(each, ["loss"])["loss"] for each in trained.evaluations.values()]
    require(scores, "the trainer evaluates during training, but train() returned no evaluation")

    best = dataclasses.replace(overfitting(device), weights=trainer.best(job, folder))

    when = "of the best checkpoint, compared with the lowest that training reported"
    assert_metrics(got=trainer.evaluate(best).results[0], expected={"loss": min(scores)}, when=when)


def with_a_witness(job: Job, size: float, starts: Sequence[float], falls: Sequence[bool]) -> Job:
    """Validation gains rows whose logit is `size` times one weight, which starts as given.

    All their labels are 1, so that they add exactly 0 to the loss while their logit is large. The
    other rows have the same logits as before, at every step.
    """
    count, signs = len(starts), np.ones(job.features)
    signs[:count] = np.where(falls, -1, 1)
    kernel = np.zeros((job.features, job.classes), np.float32)
    kernel[:count] = np.array(starts)[:, None]
    weights = {"kernel": kernel, "bias": (-signs @ kernel).astype(np.float32)}
    extra = size * np.eye(job.features)[np.arange(4) % count]
    inputs = np.concatenate([job.validation.inputs * signs, extra])
    labels = np.concatenate([job.validation.labels, np.ones((4, job.classes))])
    train = labelled(job.train.inputs * signs, job.train.labels)
    return dataclasses.replace(
        job, weights=weights, train=train, validation=labelled(inputs, labels)
    )


def moved_by(trainer: Trainer, job: Job, step: int) -> float:
    """How far each weight of the kernel has moved, halfway between this step and the next."""
    weights = trainer.expect(job).weights[step : step + 2]
    return float(np.mean([each["kernel"] for each in weights]))


@requirement("TRN-41", case("zero-score"))
def test_a_loss_of_zero_is_the_best(trainer: Trainer, device: Device) -> None:
    job = keeping_the_best(trainer, device, steps=3)
    job = with_a_witness(job, 1e5, [moved_by(trainer, job, 1)], falls=[True])
    rows = job.validation
    job = dataclasses.replace(job, validation=labelled(rows.inputs[4:], rows.labels[4:]))

    _, folder = in_legs(trainer, job)

    assert_best(trainer, job, folder, 1, ", of exactly 0")


@requirement("TRN-47", case("first", stops=[1]), case("later", stops=[4, 5]), seconds=2)
def test_passes_over_a_nan_score(trainer: Trainer, device: Device, stops: list[int]) -> None:
    job, folder = keeping_the_best(trainer, device, steps=max(*stops, BEST) + 1), trainer.folder()
    *before, poisoned, last = legs(job, stops)
    for leg in before:
        trainer.train(leg, folder)
    poisoned = dataclasses.replace(poisoned, validation=with_nan(job.validation, 1))
    if refuses(lambda: trainer.train(poisoned, folder)) and not before:
        last = job  # It may have stopped before its first save.

    trainer.train(last, folder)

    try:
        assert_best(trainer, job, folder, BEST, f" and that of step {stops[-1]} was NaN")
    except Violation:
        if not holds(lambda: assert_best(trainer, job, in_legs(trainer, job, stops)[1], BEST)):
            raise NotApplicable("Without a NaN it loses the best at a resume too.") from None
        raise


@requirement("TRN-47", case("overflow"))
def test_passes_over_nan_scores_in_one_run(trainer: Trainer, device: Device) -> None:
    job, limit = keeping_the_best(trainer, device, steps=6), 1.25
    # A weight above the limit makes its witness's logit overflow: at step 1, and at step 5 and 6.
    starts = [limit + moved_by(trainer, job, 1), limit - moved_by(trainer, job, 4)]
    job = with_a_witness(job, float(np.finfo(np.float32).max) / limit, starts, [True, False])
    try:
        trained, folder = in_legs(trainer, job)
    except Raised:
        trainer.train(keeping_the_best(trainer, device, steps=1))
        return
    scores = {step: picked(each, ["loss"])["loss"] for step, each in trained.evaluations.items()}
    lost = [step for step, score in scores.items() if not np.isfinite(score)]
    if not lost or BEST in lost:
        raise NotApplicable("The validation loss does not overflow as it does in float32.")

    assert_best(trainer, job, folder, BEST, f" and those of steps {lost} were not finite")
