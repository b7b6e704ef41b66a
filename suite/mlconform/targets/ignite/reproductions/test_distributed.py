"""What Ignite does wrong on two ranks, shown with Ignite alone."""

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint

from mlconform.targets._shared.reproductions.ranks import on_two_ranks, unequal_targets, weight

from .test_trainer import evaluated, mean, shuffled


def distributed_trainer():
    idist.sync()
    model = idist.auto_model(weight())
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), 1.0))
    return model, create_supervised_trainer(model, optimizer, mean)


def trained_on_unequal_targets(rank):
    model, trainer = distributed_trainer()
    trainer.run([(unequal_targets(rank), torch.zeros(1))])
    return model.module.weight.item()


def test_dist_05_a_rank_with_few_targets_counts_as_much_as_one_with_many():
    assert on_two_ranks(trained_on_unequal_targets) == [-3, -3]


def test_dist_10_evaluation_counts_the_padding():
    assert on_two_ranks(evaluated) == [1.5, 1.5]


def test_dist_12_every_seed_gives_the_same_order():
    first, second = (on_two_ranks(shuffled, seed) for seed in (1, 20))

    assert sorted(first[0] + first[1]) == list(range(64))
    assert first == second


def checkpoints_at_each_write(rank, folder):
    on_disk, save = [], torch.save

    def look_and_save(*arguments):
        on_disk.append(len(list(folder.glob("*.pt"))))
        save(*arguments)

    torch.save = look_and_save
    model, trainer = distributed_trainer()
    trainer.add_event_handler(Events.ITERATION_COMPLETED, Checkpoint({"model": model}, folder))
    trainer.run([(torch.ones(1), torch.zeros(1))] * 2)
    return on_disk


def test_dist_20_rank_0_removes_the_only_checkpoint_before_it_saves(tmp_path):
    assert on_two_ranks(checkpoints_at_each_write, tmp_path) == [[0, 0], []]
