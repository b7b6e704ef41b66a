"""The validation loss and the ranking metrics."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mlconform.checking import (
    Arrays,
    Device,
    Violation,
    assert_identical,
    case,
    each,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.trainer.harness import reports
from mlconform.contracts.trainer.harness.metric_comparisons import assert_metrics, picked
from mlconform.contracts.trainer.harness.problems import (
    ever_harder,
    one_hot,
    one_video,
    probe,
    ranked,
    sparsely_ranked,
    unevenly_masked,
    uses,
)
from mlconform.contracts.trainer.harness.resuming import restarted
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.oracles import probe_models
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.oracles.ranking_metrics import METRICS, ranking
from mlconform.contracts.trainer.protocol import Metrics

LOSS = case("loss", names=["loss"])
RANKING = case("ranking", needs=["ranking"], names=METRICS)


def assert_loss_of_all(got: Metrics, job: Job, weights: Arrays, when: str) -> None:
    """A mean of the batches' means has seen every example too. TRN-21 is about that."""
    by_batch = probe_models.mean_of_batches(weights, job.validation, job.validation_batch_size)
    if not abs(picked(got, ["loss"])["loss"] - by_batch) <= oracle.LOSS_TOLERANCE:
        assert_metrics(
            got=got, expected={"loss": probe_models.loss(weights, job.validation)}, when=when
        )


@requirement(
    "TRN-20",
    case("whole-batches", count=8, iterable=False),
    case("remainder", count=11, iterable=False),
    case("under-one-batch", count=3, iterable=False),
    case("long", count=4404, iterable=False),
    case("iterable", needs=["iterable"], count=11, iterable=True),
)
def test_evaluates_each_example_once(
    trainer: Trainer, device: Device, count: int, iterable: bool
) -> None:
    job = probe(device, validation=ever_harder(count), iterable=iterable)
    all_but_last = probe_models.loss(job.weights, job.validation, slice(-1))
    gap = abs(all_but_last - probe_models.loss(job.weights, job.validation))
    require(gap > 20 * oracle.LOSS_TOLERANCE, "leaving out the last example changes the mean loss")

    (metrics,) = trainer.evaluate(job).results

    assert_loss_of_all(metrics, job, job.weights, f"of {count} examples in batches of 4")


@requirement("TRN-20", case("during-training"))
def test_evaluates_all_during_training(trainer: Trainer, device: Device) -> None:
    job = probe(device, steps=9, evaluate_every=3, validation=ever_harder(12))
    weights = trainer.expect(job).weights

    evaluations = trainer.train(job).evaluations

    if not {3, 6, 9} <= evaluations.keys():
        raise Violation(f"steps with an evaluation: got {list(evaluations)}, expected 3, 6 and 9")
    reports.assert_evaluations(job, trainer.conventions, evaluations, weights)


@requirement("TRN-21", LOSS, RANKING)
def test_any_batch_size_gives_the_same(trainer: Trainer, device: Device, names: list[str]) -> None:
    def in_batches_of(size: int) -> Metrics:
        job = dataclasses.replace(ranked(device), validation_batch_size=size)
        return picked(trainer.evaluate(job).results[0], names)

    at_once = in_batches_of(24)
    for size in (1, 7, 32):
        when = f"of 24 examples in batches of {size}, compared with one batch"
        assert_metrics(got=in_batches_of(size), expected=at_once, when=when)


@requirement("TRN-22", LOSS, RANKING)
def test_evaluating_twice_gives_the_same(
    trainer: Trainer, device: Device, names: list[str]
) -> None:
    first, second = trainer.evaluate(ranked(device), times=2).results
    when = "of the second evaluation, compared with the first"
    assert_metrics(got=second, expected=picked(first, names), when=when)


@requirement("TRN-23", case("weights"))
def test_evaluation_changes_no_weight(trainer: Trainer, device: Device) -> None:
    job = probe(device, l2=0.1 if trainer.has("l2") else 0.0)
    after = trainer.evaluate(job).weights
    assert_identical(got=after, expected=job.weights, when="after an evaluation")


@requirement("TRN-23", case("dropout-off", needs=["dropout"]))
def test_evaluates_without_dropout(trainer: Trainer, device: Device) -> None:
    plain, dropping = (trainer.evaluate(probe(device, dropout=p)).results[0] for p in (0.0, 0.5))
    when = "of a model with dropout, compared with one without"
    assert_metrics(got=dropping, expected=picked(plain, ["loss"]), when=when)


@requirement(
    "TRN-23",
    case("dropout-off-in-training", needs=["dropout"], saved=False),
    case("dropout-off-in-a-checkpoint", needs=["dropout", "eval_from_checkpoint"], saved=True),
)
def test_validates_without_dropout(trainer: Trainer, device: Device, saved: bool) -> None:
    interval: dict[str, int] = {"save_every" if saved else "evaluate_every": 2}
    job, folder = probe(device, steps=2, dropout=0.5, **interval), trainer.folder()
    trained = trainer.train(job, folder)

    metrics = trainer.evaluate_checkpoint(job, folder) if saved else trained.evaluations.get(2, {})

    assert_loss_of_all(
        metrics, job, trained.weights, "at step 2, compared with the loss without dropout"
    )


@requirement("TRN-23", case("dropout-back-on", needs=["dropout"]))
def test_trains_with_dropout_after_evaluating(trainer: Trainer, device: Device) -> None:
    job = one_hot(device, 32, batch_size=8, steps=4, dropout=0.5, evaluate_every=1)

    trained = trainer.train(job)

    # An input is dropped or doubled, so a plain 1 has met no dropout.
    is_plain = (uses(job, trained.weights) == 1).reshape(job.steps, -1).any(axis=1)
    require(
        trained.evaluations and not is_plain[0],
        "the trainer evaluates during training and applies dropout in its first update. Check that "
        "the adapter passes on job.dropout and job.evaluate_every",
    )
    if is_plain.any():
        raise Violation(f"update {is_plain.argmax() + 1}, after an evaluation, has no dropout")


@requirement("TRN-24", case("newest"))
def test_evaluates_the_newest_checkpoint(trainer: Trainer, device: Device) -> None:
    job, folder = probe(device, steps=12, save_every=3), trainer.folder()
    trainer.train(job, folder)
    saved = trainer.checkpoints(job, folder)
    require(saved, "training leaves a checkpoint, but checkpoints() found none")

    metrics = trainer.evaluate_checkpoint(restarted(job), folder)

    when = f"of a folder whose newest checkpoint is that of step {max(saved)}"
    assert_loss_of_all(metrics, job, saved[max(saved)], when)


@requirement("TRN-24", case("none"))
def test_refuses_to_evaluate_no_checkpoint(trainer: Trainer, device: Device) -> None:
    job, folder = probe(device, steps=1, save_every=1), trainer.folder()
    trainer.train(job, folder)
    trainer.evaluate_checkpoint(job, folder)
    if not refuses(lambda: trainer.evaluate_checkpoint(job, trainer.folder())):
        raise Violation("an empty folder is evaluated without an error")


@requirement("TRN-25", *each("name", METRICS))
def test_computes_the_metric(trainer: Trainer, device: Device, name: str) -> None:
    job = dataclasses.replace(ranked(device), validation_batch_size=24)
    due = ranking(probe_models.logits(job.weights, job.validation.inputs), job.validation.labels)
    require(0.05 < due[name] < 0.95, "the ranking is neither hopeless nor perfect")

    (metrics,) = trainer.evaluate(job).results

    assert_metrics(got=metrics, expected=picked(due, [name]), when="of 24 videos and 32 classes")


@requirement("TRN-25", case("sparse", make=sparsely_ranked), case("one-video", make=one_video))
def test_computes_the_metrics_of_few_labels(
    trainer: Trainer, device: Device, make: Callable[[Device], Job]
) -> None:
    job = dataclasses.replace(make(device), validation_batch_size=24)
    due = ranking(probe_models.logits(job.weights, job.validation.inputs), job.validation.labels)

    (metrics,) = trainer.evaluate(job).results

    assert_metrics(
        got=metrics,
        expected=due,
        when=f"of {len(job.validation)} video(s) with few of {job.classes} classes",
    )


@requirement(
    "TRN-27",
    case("even", count=24, names=["loss"]),
    case("uneven", count=23, names=["loss"]),
    case("idle-replica", count=21, names=["loss"]),
    case("ranking", needs=["ranking"], count=23, names=METRICS),
)
def test_replicas_evaluate_like_one(
    trainer: Trainer, device: Device, count: int, names: list[str]
) -> None:
    jobs = (dataclasses.replace(ranked(device, count), replicas=number) for number in (1, 2))
    one, two = (trainer.evaluate(job).results[0] for job in jobs)
    when = f"of {count} examples in batches of 4 on two replicas, compared with one"
    assert_metrics(got=two, expected=picked(one, names), when=when)


@requirement(
    "TRN-40",
    case("evaluation", needs=["evaluate"], masked=slice(0)),
    case("empty-evaluation-batch", needs=["evaluate"], masked=slice(4, 8)),
)
def test_evaluates_targets_equally(trainer: Trainer, device: Device, masked: slice) -> None:
    job = probe(device, validation=unevenly_masked(16))
    job.validation.mask[masked] = 0
    due = probe_models.loss(job.weights, job.validation)
    by_batch = probe_models.mean_of_batches(job.weights, job.validation, job.validation_batch_size)
    require(
        not np.isclose(due, by_batch, rtol=1e-3),
        "the mean over all targets differs from the mean of the batches' means",
    )

    (metrics,) = trainer.evaluate(job).results

    when = f"of batches with {job.validation.mask.reshape(4, -1).sum(axis=1)} unmasked targets"
    assert_metrics(got=metrics, expected={"loss": due}, when=when)
