"""The number of updates, and the arithmetic of each."""

import dataclasses
from typing import Any

import numpy as np

from mlconform.checking import (
    Device,
    NotApplicable,
    Violation,
    assert_close,
    case,
    is_close,
    require,
    requirement,
)
from mlconform.contracts.trainer.harness import reports
from mlconform.contracts.trainer.harness.problems import (
    SCHEDULE,
    examples,
    full_batches,
    probe,
    unevenly_masked,
)
from mlconform.contracts.trainer.harness.resuming import assert_final_step_saved, in_legs
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Adam, Job, Sgd
from mlconform.contracts.trainer.oracles import training as oracle

Changes = dict[str, Any]

ADAM = {"optimizer": Adam(), "rate": 0.1}
MOMENTUM = {"optimizer": Sgd(momentum=0.8)}
ACCUMULATE = case("accumulate", needs=["accumulate"], changes={"accumulate": 2})
REPLICAS = case("replicas", needs=["replicas"], changes={"replicas": 2})


@requirement(
    "TRN-01",
    case("single-steps", steps=7, per_loop=1),
    case("whole-loops", steps=12, per_loop=4),
    case("short-last-loop", steps=10, per_loop=4),
    case("one-short-loop", steps=3, per_loop=8),
)
def test_makes_n_updates(trainer: Trainer, device: Device, steps: int, per_loop: int) -> None:
    job = probe(device, steps=steps, steps_per_loop=per_loop)
    further = trainer.expect(dataclasses.replace(job, steps=2 * steps + per_loop))
    further.require_movement()

    trained = trainer.train(job)

    asked = f"when asked for {steps} steps, {per_loop} per inner loop"
    for made, weights in enumerate(further.weights):
        reached = is_close(got=trained.weights, expected=weights, tolerance=oracle.tolerance(job))
        if reached and made != steps:
            raise Violation(f"updates {asked}: got {made}")
    if trained.step != steps:
        raise Violation(f"the trainer's step counter {asked}: got {trained.step}")
    due = further.weights[steps]
    assert_close(got=trained.weights, expected=due, tolerance=oracle.tolerance(job), when=asked)


@requirement(
    "TRN-01",
    case("epochs", needs=["epochs"], epochs=4, accumulate=1),
    case("epochs-accumulate", needs=["epochs", "accumulate"], epochs=12, accumulate=3),
)
def test_runs_n_epochs(trainer: Trainer, device: Device, epochs: int, accumulate: int) -> None:
    # Under every convention, these epochs leave nothing over.
    job = probe(device, train=examples(19), epochs=epochs, accumulate=accumulate)
    job = dataclasses.replace(job, steps=oracle.updates_in(epochs, job, trainer.conventions))

    made = trainer.train(job).step

    how = f"in {epochs} epochs of 19 examples, with {accumulate} batch(es) of 4 in each"
    if made != job.steps:
        raise Violation(f"updates {how}: got {made}, expected {job.steps}")
    trainer.assert_follows_oracle(job, how)


@requirement(
    "TRN-02",
    case("sgd", changes={}),
    case("momentum", changes=MOMENTUM),
    case("adam", changes=ADAM),
)
def test_follows_the_optimiser(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, **changes)
    trainer.assert_follows_oracle(job, f"of {job.optimizer} at rate {job.rate}")


@requirement(
    "TRN-03",
    case("sgd", changes={}),
    case("adam", changes={"optimizer": Adam()}),
    case("loops", changes={"steps_per_loop": 4}),
    case("groups", needs=["group_rates"], changes={"bias_factor": 0.25}),
    ACCUMULATE,
)
def test_follows_the_schedule(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, steps=12, schedule=SCHEDULE, **changes)
    trainer.assert_follows_oracle(job, f"at the rates {', '.join(map(str, SCHEDULE[:3]))}, ...")


@requirement(
    "TRN-51",
    case("sgd", changes={}),
    case("one-update", changes={"warmup": 1}),
    case("longer-than-the-run", changes={"warmup": 12}),
    ACCUMULATE,
)
def test_warms_up(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, **{"steps": 8, "warmup": 5} | changes)
    first = 0 if trainer.conventions.warmup_starts_at_zero else job.rate_at(1)
    trainer.assert_follows_oracle(
        job, f"with a warm-up of {job.warmup}, from {first:g} to {job.rate}"
    )


@requirement(
    "TRN-51",
    case("plateau", bias_factor=1.0),
    case("plateau-groups", needs=["group_rates"], bias_factor=0.25),
)
def test_warms_up_to_the_jobs_rate(trainer: Trainer, device: Device, bias_factor: float) -> None:
    """Only an update well after the warm-up is judged, so that a late start hides no wrong end."""
    job = full_batches(device, steps=7, warmup=3, bias_factor=bias_factor)
    before = trainer.train(dataclasses.replace(job, steps=job.steps - 1)).weights
    last = trainer.expect(dataclasses.replace(job, weights=before, steps=1, warmup=0))
    last.require_movement()
    when = f"after update 7, at the rate of {job.rate} that a warm-up of 3 has reached"
    when += f", times {bias_factor} for the bias" * (bias_factor != 1)
    got = trainer.train(job).weights
    assert_close(got=got, expected=last.weights[1], tolerance=oracle.tolerance(job), when=when)


@requirement(
    "TRN-04",
    case("every-step", changes={"log_every": 1}),
    case("interval", changes={}),
    case("loops", changes={"steps_per_loop": 2}),
    ACCUMULATE,
    REPLICAS,
)
def test_reports_the_declared_loss(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, **{"steps": 12, "log_every": 4} | changes)

    reported = trainer.train(job).losses

    due = range(job.log_every or 1, job.steps + 1, job.log_every or 1)
    if not set(due) <= reported.keys() <= set(range(1, job.steps + 1)):
        raise Violation(f"steps with a reported loss: got {list(reported)}, expected {list(due)}")
    reports.assert_losses(job, trainer.conventions, reported, trainer.expect(job))


def require_effect(trainer: Trainer, job: Job, **without: Any) -> None:
    runs = (trainer.expect(each).weights[-1] for each in (job, dataclasses.replace(job, **without)))
    same = is_close(got=next(runs), expected=next(runs), tolerance=100 * oracle.tolerance(job))
    require(not same, f"the setting {' and '.join(without)} changes the expected weights")


@requirement("TRN-05", case("sgd", changes={}), case("adam", changes=ADAM), ACCUMULATE, REPLICAS)
def test_penalises_once(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, l2=0.1, **changes)
    require_effect(trainer, job, l2=0.0)
    penalised = "kernel and bias" if trainer.conventions.bias_penalised else "the kernel alone"
    trainer.assert_follows_oracle(job, f"with l2={job.l2} on {penalised}")


@requirement(
    "TRN-50",
    case("constant-rate", changes={}),
    case("schedule", needs=["schedule"], changes={"schedule": SCHEDULE}),
    ACCUMULATE,
)
def test_decays_the_weights(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, weight_decay=0.3, **ADAM | changes)
    require_effect(trainer, job, weight_decay=0.0)
    trainer.assert_follows_oracle(job, "of AdamW, with a decay of 0.3 on the kernel alone")


@requirement("TRN-06", case("one-batch", changes={}), ACCUMULATE, REPLICAS)
def test_clips_the_whole_gradient(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, **changes)
    clip = round(float(np.median(trainer.expect(job).norms)), 2)
    job = dataclasses.replace(job, clip=clip)
    norms = trainer.expect(job).norms
    require(min(norms) < 0.95 * clip, "some gradients are small enough not to be clipped")
    require_effect(trainer, job, clip=None)
    trainer.assert_follows_oracle(job, f"with the norm clipped at {clip}")


@requirement("TRN-06", case("tight", needs=["accumulate"]))
def test_clips_no_part_of_the_sum(trainer: Trainer, device: Device) -> None:
    job = probe(device, accumulate=4, steps=6, clip=0.02, rate=5.0)
    require(min(trainer.expect(job).norms) > 4 * 0.02, "even a part of the sum exceeds the limit")
    trainer.assert_follows_oracle(job, "of 4 micro-batches each, with the norm clipped at 0.02")


@requirement(
    "TRN-07",
    case("sgd", changes={"accumulate": 2}),
    case("adam", changes={"accumulate": 2, **ADAM}),
    case("short-window", changes={"accumulate": 3}),
    case("short-batch", changes={"accumulate": 3, "train": examples(19)}),
    case("epoch-under-a-window", changes={"accumulate": 3, "train": examples(8)}),
)
def test_accumulates(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, steps=6, **changes)
    window = trainer.conventions.short_window
    if not oracle.updates_in(job.accumulate, job, trainer.conventions):
        raise NotApplicable("The trainer drops short windows, so this job has no update.")
    how = (
        f"of {job.accumulate} batches of 4 each, with {len(job.train)} examples per epoch and "
        f"short_window={window!r}"
    )
    trainer.assert_follows_oracle(job, how)


@requirement(
    "TRN-26",
    case("sgd", changes={}),
    case("adam", changes=ADAM),
    ACCUMULATE,
)
def test_replicas_train_like_one(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, **changes)
    trainer.assert_same_run(
        got=trainer.train(dataclasses.replace(job, replicas=2)).weights,
        expected=job,
        when="on two replicas, compared with one",
    )


@requirement("TRN-38", case("small-updates", rate=1e-4), case("large-updates", rate=0.5))
def test_keeps_master_weights(trainer: Trainer, device: Device, rate: float) -> None:
    job = probe(device, rate=rate)
    full = trainer.train(job).weights
    moved = {name: full[name] - start for name, start in job.weights.items()}
    furthest = max(float(np.abs(change).max()) for change in moved.values())
    require(furthest > rate / 10, "the float32 run changes the weights, but they have barely moved")

    mixed = trainer.train(dataclasses.replace(job, precision="bfloat16")).weights

    if is_close(got=mixed, expected=full, tolerance=0) and rate > 0.1:
        raise NotApplicable(f"On this {device} the framework computes bfloat16 in float32.")
    assert_close(
        got={name: mixed[name] - start for name, start in job.weights.items()},
        expected=moved,
        # bfloat16 rounds to 0.4%, several times in each gradient.
        tolerance=0.05 * furthest,
        when=f"moved by {job.steps} updates at rate {rate} in bfloat16, compared with float32",
    )


@requirement("TRN-38", case("saved", needs=["checkpoint"]))
def test_saves_the_master_weights(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=2, save_every=2, precision="bfloat16")
    assert_final_step_saved(trainer, job, *in_legs(trainer, job))


@requirement("TRN-40", case("empty-micro-batch", needs=["accumulate"]))
def test_a_batch_without_targets_adds_nothing(trainer: Trainer, device: Device) -> None:
    job = probe(device, accumulate=2)
    job.train.mask[4:8] = job.train.mask[8:12] = 0
    trainer.assert_follows_oracle(job, "in which one of two micro-batches is wholly masked")


@requirement("TRN-40", case("one-batch", changes={}), ACCUMULATE, REPLICAS)
def test_weights_targets_equally(trainer: Trainer, device: Device, changes: Changes) -> None:
    job = probe(device, train=unevenly_masked(16), **changes)
    trainer.assert_follows_oracle(job, "on batches with 10 and with 5 unmasked targets")
