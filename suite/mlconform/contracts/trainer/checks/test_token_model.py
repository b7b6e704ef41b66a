"""A language model: tied weights, a buffer, and sentences with unequal numbers of targets."""

from typing import Any

from mlconform.checking import Device, case, requirement
from mlconform.contracts.trainer.harness.metric_comparisons import assert_metrics
from mlconform.contracts.trainer.harness.problems import probe, with_equal_batches, with_tokens
from mlconform.contracts.trainer.harness.resuming import assert_resumes, in_legs, restarted
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Adam
from mlconform.contracts.trainer.oracles import probe_models

ADAMW = {"optimizer": Adam(), "rate": 0.1, "weight_decay": 0.3}


@requirement("TRN-52", case("sgd", changes={}), case("adamw", needs=["adamw"], changes=ADAMW))
def test_trains_tied_weights_once(
    trainer: Trainer, device: Device, changes: dict[str, Any]
) -> None:
    trainer.assert_follows_oracle(with_tokens(probe(device, **changes)), "of the token model")


@requirement("TRN-52", case("resumed", needs=["checkpoint"]))
def test_restores_the_tie_and_the_buffer(trainer: Trainer, device: Device) -> None:
    job = with_equal_batches(with_tokens(probe(device, steps=6, save_every=2)), 1)
    assert_resumes(trainer, job, [2], " with other initial weights and another buffer")


@requirement("TRN-52", case("evaluated", needs=["eval_from_checkpoint"]))
def test_the_restored_model_computes_alike(trainer: Trainer, device: Device) -> None:
    job = with_tokens(probe(device, steps=2, save_every=2))
    trained, folder = in_legs(trainer, job)

    metrics = trainer.evaluate_checkpoint(restarted(job), folder)

    due = probe_models.loss(trained.weights, job.validation)
    when = "of the token model from its checkpoint, compared with that of the trained weights"
    assert_metrics(got=metrics, expected={"loss": due}, when=when)


@requirement("TRN-40", case("tokens", needs=["token_model", "accumulate"]))
def test_weights_tokens_equally(trainer: Trainer, device: Device) -> None:
    job = with_tokens(probe(device, accumulate=2), masked=True)
    trainer.assert_follows_oracle(job, "on micro-batches with 16 and with 6 unmasked tokens")
