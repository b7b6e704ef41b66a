"""What Ignite's engine and handlers do wrong, shown with Ignite alone."""

import math
import struct

import ignite.distributed as idist
import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, TerminateOnNan
from ignite.metrics import Loss
from ignite.utils import manual_seed

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, weight


def mean(outputs, _):
    return outputs.mean()


def batches(*gradients):
    return [(torch.tensor([[each]]), torch.zeros(1)) for each in gradients]


def saving(folder, value=0.0):
    """A trainer that subtracts each batch from its one weight and saves, and what it saves."""
    model = weight(value)
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 1.0), mean)
    objects = {"model": model, "trainer": trainer}
    trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    saver = Checkpoint(objects, DiskSaver(folder, require_empty=False))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, saver)
    return trainer, objects


def resumed(folder, gradients, first, then):
    """The weight after a run to iteration `first`, and one from its checkpoint to `then`."""
    saving(folder)[0].run(batches(*gradients), max_iters=first)
    trainer, objects = saving(folder)
    Checkpoint.load_objects(objects, folder / f"checkpoint_{first}.pt")
    trainer.run(batches(*gradients), max_iters=then)
    return objects["model"].weight.item()


def shuffled(rank, seed):
    idist.sync()
    manual_seed(seed)
    return [row.item() for row in idist.auto_dataloader(range(64), shuffle=True)]


def test_trn_10_the_seed_does_not_reach_the_sampler():
    first, second = (on_two_ranks(shuffled, seed)[0] for seed in (1, 2))

    assert len(first) == 32
    assert first == second


def test_trn_13_a_finished_run_is_trained_again(tmp_path):
    assert resumed(tmp_path, [1.0], first=3, then=3) == -6


def test_trn_15_a_resumed_epoch_starts_from_its_first_batch(tmp_path):
    assert resumed(tmp_path, [1.0, 10.0], first=1, then=2) == -2


def test_trn_17_there_is_no_checkpoint_while_the_next_is_written(tmp_path, monkeypatch):
    on_disk, save = [], torch.save

    def look_and_save(*arguments):
        on_disk.append(list(tmp_path.glob("*.pt")))
        save(*arguments)

    monkeypatch.setattr(torch, "save", look_and_save)

    saving(tmp_path)[0].run(batches(1.0, 1.0))

    assert on_disk == [[], []]


def test_trn_18_overwritten_weights_are_loaded(tmp_path):
    saving(tmp_path, 1234.5)[0].run(batches(0.0))
    path = tmp_path / "checkpoint_1.pt"
    path.write_bytes(path.read_bytes().replace(struct.pack("f", 1234.5), struct.pack("f", 7)))
    _, objects = saving(tmp_path)

    Checkpoint.load_objects(objects, path)

    assert objects["model"].weight == 7


def test_trn_19_a_failed_save_loses_the_checkpoint_before_it(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    trainer, _ = saving(tmp_path)
    trainer.run(batches(1.0), max_iters=1)
    assert list(tmp_path.iterdir())
    monkeypatch.setattr(torch, "save", fail)

    with pytest.raises(OSError, match="No space"):
        trainer.run(batches(1.0), max_iters=2)

    assert not list(tmp_path.iterdir())


def evaluated(rank):
    """The mean of the rows is 1."""
    idist.sync()
    rows = [(torch.tensor([each]), 0) for each in (3.0, 0.0, 0.0)]
    evaluator = create_supervised_evaluator(weight(1.0), {"loss": Loss(mean)})
    return evaluator.run(idist.auto_dataloader(rows, shuffle=False)).metrics["loss"]


def test_trn_27_an_example_is_evaluated_twice():
    assert on_two_ranks(evaluated) == [1.5, 1.5]


def test_trn_28_a_nan_run_saves_and_ends_normally(tmp_path):
    saving(tmp_path)[0].run(batches(1.0, math.nan, 1.0))

    (path,) = tmp_path.iterdir()
    assert torch.load(path)["model"]["weight"].isnan()


def test_trn_43_a_finished_run_counts_from_zero_again():
    seen = []
    engine = Engine(lambda engine, _: seen.append(engine.state.iteration))
    engine.load_state_dict({"iteration": 2, "epoch_length": 2, "max_iters": 2})

    engine.run(range(2), max_iters=2)

    assert seen == [1, 2]


def test_trn_47_a_first_score_of_nan_stays_the_best(tmp_path):
    engine = Engine(lambda _, score: score)
    best = Checkpoint({"model": weight()}, tmp_path, score_function=lambda _: engine.state.output)
    engine.add_event_handler(Events.ITERATION_COMPLETED, best)

    engine.run([math.nan, 0.5, 0.9])

    assert best.last_checkpoint.name == "model_nan.pt"
