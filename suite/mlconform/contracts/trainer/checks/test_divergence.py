"""Losses and weights that are not finite, and gradients that overflow under a loss scale."""

import dataclasses
from typing import Any

import numpy as np

from mlconform.checking import (
    Device,
    Raised,
    Violation,
    assert_close,
    case,
    each,
    is_close,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.trainer.harness import reports
from mlconform.contracts.trainer.harness.metric_comparisons import picked
from mlconform.contracts.trainer.harness.problems import (
    CLASSES,
    FEATURES,
    labelled,
    probe,
    taken,
    with_equal_batches,
    with_nan,
)
from mlconform.contracts.trainer.harness.resuming import in_legs
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Adam, Job
from mlconform.contracts.trainer.oracles import training as oracle

Changes = dict[str, Any]


def with_nan_in_third_batch(job: Job) -> Job:
    """In its last row, which a second replica gets however the batch is split."""
    return dataclasses.replace(job, train=with_nan(job.train, 3 * job.batch_size - 1))


def overflowing(job: Job) -> Job:
    """The one loss is finite, and the weights after its update are not."""
    train = labelled(1000 * job.train.inputs, job.train.labels)
    return dataclasses.replace(job, train=train, rate=1e38, steps=1)


@requirement("TRN-28", case("loss", replicas=1), case("replicas", needs=["replicas"], replicas=2))
def test_fails_on_a_nan_loss(trainer: Trainer, device: Device, replicas: int) -> None:
    job = probe(device, replicas=replicas)
    trainer.train(job)
    if not refuses(lambda: trainer.train(with_nan_in_third_batch(job))):
        raise Violation("with a NaN loss from step 3 on, the run ends without an error")


@requirement("TRN-28", *each("cause", ["saved-nan", "saved-overflow"], needs=["checkpoint"]))
def test_saves_only_finite_weights(trainer: Trainer, device: Device, cause: str) -> None:
    job, folder = probe(device, steps=4, save_every=1), trainer.folder()
    require(
        trainer.once(("saved", job), lambda: trainer.checkpoints(job, in_legs(trainer, job)[1])),
        "a run with a finite loss saves a checkpoint, but checkpoints() found none",
    )
    job = with_nan_in_third_batch(job) if cause == "saved-nan" else overflowing(job)

    refuses(lambda: trainer.train(job, folder))

    for step, weights in trainer.checkpoints(job, folder).items():
        for name, values in weights.items():
            if (bad := values[~np.isfinite(values)]).size:
                raise Violation(f"{name} in the checkpoint of step {step}: got {bad[0]}")


@requirement("TRN-46", case("every-step", log_every=1), case("interval", log_every=4))
def test_reports_a_nan_loss(trainer: Trainer, device: Device, log_every: int) -> None:
    job = probe(device, steps=12, log_every=log_every)
    trainer.train(job)
    job = dataclasses.replace(with_nan_in_third_batch(job), steps=4)
    try:
        trained = trainer.train(job)
    except Raised:
        return

    finite = {step: loss for step, loss in trained.losses.items() if np.isfinite(loss)}
    if np.isnan(trained.weights["kernel"]).any():
        if late := [step for step in finite if step >= 3]:
            raise Violation(
                f"loss reported at step {late[0]}, with a NaN in batch 3 and in the weights "
                f"since: got {finite[late[0]]:.8g}, expected nan"
            )
    elif log_every == 1 and 3 in finite:
        # It has skipped that batch. Its step 3 is then the next one.
        job = dataclasses.replace(job, train=taken(job.train, np.r_[:8, 12:16]), steps=3)
        reports.assert_losses(job, trainer.conventions, finite, trainer.expect(job))


@requirement(
    "TRN-46",
    case("evaluation", needs=["evaluate"], changes={}),
    case("evaluation-replicas", needs=["evaluate", "replicas"], changes={"replicas": 2}),
    case("during-training", needs=["evaluate"], changes={"steps": 2, "evaluate_every": 2}),
)
def test_reports_a_nan_evaluation(trainer: Trainer, device: Device, changes: Changes) -> None:
    def losses(job: Job) -> list[float]:
        during = trainer.train(job).evaluations if job.evaluate_every else None
        results = trainer.evaluate(job).results if during is None else during.values()
        return [picked(metrics, ["loss"])["loss"] for metrics in results]

    job = probe(device, **changes)
    require(losses(job), "the trainer evaluates finite data, but it returned no evaluation")
    try:
        got = losses(dataclasses.replace(job, validation=with_nan(job.validation, 3)))
    except Raised:
        return

    if got and np.isfinite(got[-1]):
        raise Violation(
            f"validation loss with a NaN in 1 of 8 examples: got {got[-1]:.8g}, expected nan"
        )


def overflowing_at_first(device: Device, **changes: Any) -> Job:
    """Its loss is finite and its gradient constant. Times the first scales, that overflows."""
    rows = labelled(np.full((4, FEATURES), 96), np.ones((4, CLASSES)))
    kernel, bias = np.full((FEATURES, CLASSES), -1, np.float32), np.zeros(CLASSES, np.float32)
    weights, scale = {"kernel": kernel, "bias": bias}, 2.0**124
    job = probe(device, weights=weights, train=rows, steps=12, loss_scale=scale, **changes)
    return dataclasses.replace(job, optimizer=Adam(), rate=0.02)


@requirement(
    "TRN-53",
    case("exact", changes={}),
    case("clip", needs=["clip"], changes={"clip": 0.2}),
)
def test_unscales_the_gradient(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, loss_scale=1024.0, **changes)
    trainer.assert_follows_oracle(job, "with the loss scaled by 1024")


@requirement(
    "TRN-53",
    case("static", needs=["static_loss_scaling"], dynamic=None),
    case("static-and-dynamic", needs=["static_loss_scaling"], dynamic=1024.0),
)
def test_unscales_by_a_fixed_factor(
    trainer: Trainer, device: Device, dynamic: float | None
) -> None:
    job = probe(device, static_loss_scale=64.0, loss_scale=dynamic)
    if dynamic and refuses(lambda: trainer.train(job)):
        trainer.train(dataclasses.replace(job, loss_scale=None))
        return
    how = "with a fixed loss scale of 64" + ", and a dynamic one from 1024" * bool(dynamic)
    trainer.assert_follows_oracle(job, how)


@requirement(
    "TRN-53",
    case("overflow", accumulate=1),
    case("overflow-accumulate", needs=["accumulate"], accumulate=2),
)
def test_skips_an_update_that_overflows(trainer: Trainer, device: Device, accumulate: int) -> None:
    job = with_equal_batches(overflowing_at_first(device, accumulate=accumulate), accumulate)
    runs = (oracle.train(job, trainer.conventions, skipped=skips) for skips in range(job.steps))
    path, tolerance = [due for run in runs for due in run.weights[1:]], oracle.tolerance(job)

    got = trainer.train(job).weights

    # How many it skips depends on how fast the scale falls, and on whether a skip is a step.
    if not any(is_close(got=got, expected=due, tolerance=tolerance) for due in path):
        nearest = min(path, key=lambda due: float(np.abs(due["bias"] - got["bias"]).max()))
        when = "after 12 steps whose first gradients overflow, compared with the nearest clean run"
        assert_close(got=got, expected=nearest, tolerance=tolerance, when=when)


@requirement("TRN-53", case("resumed", needs=["checkpoint"]))
def test_restores_the_scale(trainer: Trainer, device: Device) -> None:
    job = overflowing_at_first(device, save_every=4)

    got = in_legs(trainer, job, [8])[0].weights

    when = "when resumed after the loss scale has fallen, compared with an uninterrupted run"
    due = trainer.train(overflowing_at_first(device)).weights
    assert_close(got=got, expected=due, tolerance=oracle.tolerance(job), when=when)
