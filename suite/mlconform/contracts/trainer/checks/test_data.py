"""Which examples are used, in what order, and what must not disturb that."""

import dataclasses
import time
from typing import Any

import numpy as np

from mlconform.checking import (
    Array,
    Device,
    NotApplicable,
    Processes,
    Raised,
    Violation,
    assert_close,
    assert_identical,
    case,
    giving_up_after,
    require,
    requirement,
)
from mlconform.contracts.trainer.harness import reports
from mlconform.contracts.trainer.harness.plots import plotted, values_plot
from mlconform.contracts.trainer.harness.problems import examples, labelled, one_hot, probe, uses
from mlconform.contracts.trainer.harness.trainer import Trainer, second_process, train_once
from mlconform.contracts.trainer.job import Job, Sgd
from mlconform.contracts.trainer.oracles import training as oracle

BUFFER = 8


def uses_after(trainer: Trainer, job: Job, epochs: float) -> Array:
    job = dataclasses.replace(job, steps=int(epochs * len(job.train) / job.batch_size))
    return uses(job, trainer.train(job).weights)


def assert_uses(*, got: Array, expected: Array, when: str) -> None:
    name = "uses of example"
    with plotted(
        lambda: values_plot("uses", dict(enumerate(got)), dict(enumerate(expected)), "example")
    ):
        assert_close(got={name: got}, expected={name: expected}, tolerance=0, when=when)


def as_random_as_it_gets(trainer: Trainer, job: Job) -> tuple[Job, str]:
    offered: dict[str, Any] = {"shuffle": {"shuffle_buffer": BUFFER}, "dropout": {"dropout": 0.3}}
    used = [name for name in offered if trainer.has(name)]
    changes: dict[str, Any] = {key: value for name in used for key, value in offered[name].items()}
    job = dataclasses.replace(job, seed=5, optimizer=Sgd(momentum=0.5), **changes)
    return job, f", with {' and '.join(used)}" if used else ""


@requirement(
    "TRN-08",
    case("in-order", changes={}),
    case("shuffled", needs=["shuffle"], changes={"shuffle_buffer": BUFFER}),
    case("replicas", needs=["replicas"], changes={"replicas": 2}),
    case("iterable", needs=["iterable"], changes={"iterable": True}),
    case(
        "shuffled-replicas",
        needs=["shuffle", "replicas"],
        changes={"shuffle_buffer": BUFFER, "replicas": 2},
    ),
)
def test_uses_each_example_once(trainer: Trainer, device: Device, changes: dict[str, Any]) -> None:
    job = one_hot(device, 48, **changes)
    # Each replica may have a buffer of its own.
    waiting = job.shuffle_buffer * job.replicas * trainer.conventions.shuffle_crosses_epochs
    for epochs in (1, 2):
        extra = uses_after(trainer, job, epochs) - epochs
        is_whole = np.array_equal(extra, extra.round()) and extra.sum() == 0 and extra.max() <= 1
        if not (is_whole and extra.clip(min=0).sum() <= waiting):
            assert_uses(
                got=extra + epochs,
                expected=np.full(len(extra), epochs),
                when=f"in {epochs} epoch(s)"
                + (f", allowing for {waiting} examples in the shuffle buffer" if waiting else ""),
            )


@requirement("TRN-08", case("remainder"))
def test_treats_the_remainder_as_declared(trainer: Trainer, device: Device) -> None:
    job = one_hot(device, 10, steps=7)
    assert_uses(
        got=uses(job, trainer.train(job).weights),
        expected=uses(job, trainer.expect(job).weights[-1]),
        when=f"in 7 batches of 4 from 10 examples, the remainder {trainer.conventions.remainder} "
        "(a use in a half batch counts twice)",
    )


@requirement("TRN-08", case("short-window", needs=["accumulate"]))
def test_uses_the_examples_of_a_short_window(trainer: Trainer, device: Device) -> None:
    """How much they count is left to TRN-07, so that a wrong weight hides no lost batch."""
    # Counted in examples, the last window would be shorter than it is in batches.
    job = one_hot(device, 19, accumulate=3, steps=2)
    got, due = (
        np.sign(weights["kernel"][:, 0])
        for weights in (trainer.train(job).weights, trainer.expect(job).weights[-1])
    )
    when = "in 2 updates of up to 3 batches of 4, from 19 examples (1 stands for any use)"
    assert_uses(got=got, expected=due, when=when)


@requirement("TRN-08", case("shuffled-remainder", needs=["shuffle"]))
def test_shuffles_the_remainder_too(trainer: Trainer, device: Device) -> None:
    if trainer.conventions.shuffle_crosses_epochs:
        raise NotApplicable("The shuffle crosses epochs, so an epoch has no remainder.")
    job = one_hot(device, 22, shuffle_buffer=BUFFER)
    job = dataclasses.replace(job, steps=oracle.updates_in(1, job, trainer.conventions))
    assert_uses(
        got=np.sort(uses(job, trainer.train(job).weights)),
        expected=np.sort(uses(job, trainer.expect(job).weights[-1])),
        when=f"in a shuffled epoch of 22 examples, sorted, the remainder "
        f"{trainer.conventions.remainder} (a use in a half batch counts twice)",
    )


@requirement("TRN-09", case("seed-zero"))
def test_zero_is_a_seed(trainer: Trainer, device: Device) -> None:
    job, how = as_random_as_it_gets(trainer, probe(device))
    job = dataclasses.replace(job, seed=0)
    first, second = (trainer.train(job, trainer.folder()).weights for _ in range(2))
    assert_identical(got=second, expected=first, when=f"in a second run with the seed 0{how}")


@requirement("TRN-09", seconds=3)
def test_repeats_in_fresh_processes(trainer: Trainer, device: Device, processes: Processes) -> None:
    job, how = as_random_as_it_gets(trainer, probe(device))
    with (
        second_process(processes, job.device) as one,
        second_process(processes, job.device, new_interpreter=True) as other,
    ):
        one.start(train_once, job, trainer.folder())
        other.start(train_once, job, trainer.folder())
        first, second = one.result().weights, other.result().weights
    require(
        not np.array_equal(first["kernel"], job.weights["kernel"]),
        "training changes the weights, but train() returned the initial ones",
    )
    assert_identical(got=second, expected=first, when=f"in a second process with that seed{how}")


@requirement(
    "TRN-10", case("seed", replicas=1), case("seed-replicas", needs=["replicas"], replicas=2)
)
def test_the_order_changes_with_the_seed(trainer: Trainer, device: Device, replicas: int) -> None:
    jobs = (one_hot(device, 64, shuffle_buffer=64, seed=n, replicas=replicas) for n in (1, 2))
    one, other = (uses_after(trainer, job, 0.5) for job in jobs)
    require(
        one.any(), "training uses some examples, but the weights that train() returned show none"
    )
    if np.array_equal(one, other):
        raise Violation("the first 32 of 64 shuffled examples are the same with the seeds 1 and 2")


@requirement(
    "TRN-10", case("epoch", replicas=1), case("epoch-replicas", needs=["replicas"], replicas=2)
)
def test_the_order_changes_with_the_epoch(trainer: Trainer, device: Device, replicas: int) -> None:
    job = one_hot(device, 64, shuffle_buffer=64, seed=1, replicas=replicas)
    half, whole, more = (uses_after(trainer, job, epochs) for epochs in (0.5, 1, 1.5))
    require(
        half.any(), "training uses some examples, but the weights that train() returned show none"
    )
    if np.array_equal(half, more - whole):
        raise Violation("the first 32 of 64 shuffled examples are the same in epochs 1 and 2")


@requirement(
    "TRN-54",
    case("updates", changes={"steps": 2}),
    case("accumulate", needs=["accumulate"], changes={"accumulate": 2}),
    case("replicas", needs=["replicas"], changes={"replicas": 2, "batch_size": 2}),
)
def test_draws_new_dropout_masks(trainer: Trainer, device: Device, changes: dict[str, Any]) -> None:
    job = one_hot(device, 64, **{"steps": 1, "batch_size": 1, "dropout": 0.5} | changes)
    job = dataclasses.replace(job, train=labelled(np.ones((2, 64)), np.ones((2, 1))), rate=1e-6)

    moved = trainer.train(job).weights["kernel"]

    # Each of two equal rows keeps an input or not, so a weight moves by none, half or all.
    require(moved.any() and not moved.all(), "the trainer drops some inputs, and not all")
    if not (np.abs(moved / moved.max() - 0.5) < 0.1).any():
        raise Violation(f"with {changes}, dropout drops the same of 64 inputs from both examples")


@requirement(
    "TRN-11",
    case("logging", interval="log_every"),
    case("saving", needs=["checkpoint"], interval="save_every"),
    case("evaluation", needs=["evaluate"], interval="evaluate_every"),
)
def test_is_not_changed_by_watching(trainer: Trainer, device: Device, interval: str) -> None:
    # Every third step falls on each place in an epoch of four, its end included.
    job, how = as_random_as_it_gets(trainer, probe(device, steps=15))
    often: dict[str, Any] = {interval: 3}
    trainer.assert_same_run(
        got=trainer.train(dataclasses.replace(job, **often)).weights,
        expected=job,
        when=f"with {interval}=3, compared with a run without it{how}",
    )


@requirement("TRN-11", case("mid-window", needs=["evaluate_mid_window"]))
def test_evaluates_inside_a_window(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=6, accumulate=2)
    watched = dataclasses.replace(job, evaluate_every_batches=3)

    trained = trainer.train(watched)

    if not {1, 3, 4, 6} <= trained.evaluations.keys():
        raise Violation(
            "updates done at the evaluations after every third micro-batch, with two in a window: "
            f"got {list(trained.evaluations)}, expected 1, 3, 4 and 6"
        )
    when = "with an evaluation after every third micro-batch, compared with none"
    trainer.assert_same_run(got=trained.weights, expected=job, when=when)
    reports.assert_evaluations(
        job, trainer.conventions, trained.evaluations, trainer.expect(job).weights
    )


@requirement(
    "TRN-31",
    case("training", count=0, iterable=False),
    case("iterable", needs=["iterable"], count=0, iterable=True),
    case("under-one-batch", count=3, iterable=False),
)
def test_trains_on_nothing(
    trainer: Trainer, device: Device, time_limit: float, count: int, iterable: bool
) -> None:
    if count and trainer.conventions.remainder != "dropped":
        raise NotApplicable("The trainer uses the remainder, so this dataset is not empty to it.")
    job = probe(device, steps=3, log_every=1, iterable=iterable)
    started = time.monotonic()
    trainer.train(job, trainer.folder())
    # By the run with data, so that a slow trainer or machine gets longer.
    seconds = time_limit / 12 + 5 * (time.monotonic() - started)
    try:
        with giving_up_after(seconds, "training on an empty dataset"):
            trained = trainer.train(dataclasses.replace(job, train=examples(count)))
    except Raised:
        return
    if trained.step:
        raise Violation(f"updates counted on an empty dataset: got {trained.step}, expected 0")
    assert_identical(
        got=trained.weights, expected=job.weights, when="after training on an empty dataset"
    )
    if losses := [loss for loss in trained.losses.values() if not np.isnan(loss)]:
        raise Violation(f"loss on an empty dataset: got {losses[0]}, expected none")


@requirement("TRN-31", case("evaluation", needs=["evaluate"]))
def test_evaluates_nothing(trainer: Trainer, device: Device) -> None:
    trainer.evaluate(probe(device))
    try:
        (metrics,) = trainer.evaluate(probe(device, validation=examples(0))).results
    except Raised:
        return
    if not np.isnan(loss := metrics.get("loss", np.nan)):
        raise Violation(f"validation loss on an empty dataset: got {loss}, expected none")
