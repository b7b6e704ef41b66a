import os
import signal

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader

from mlconform.targets._shared.reproductions.ranks import (
    HUNG,
    on_two_ranks,
    unequal_targets,
    weight,
)


class Module(LightningModule):
    def __init__(self, value=0.0, on_batch=lambda: None):
        super().__init__()
        self.layer, self.on_batch, self.rows, self.draws = weight(value), on_batch, [], []
        self.register_buffer("buffer", torch.zeros(1))

    def training_step(self, batch):
        self.on_batch()
        self.rows += batch.flatten().tolist()
        self.draws.append(torch.rand(()).item())
        return self.layer(batch).mean()

    def validation_step(self, batch):
        self.log("loss", self.layer(batch).mean(), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet, **options)


def fit(batches, module=None, **options):
    trainer(**options).fit(module := module or Module(), batches)
    return module


def numbered(count):
    return DataLoader(torch.arange(count, dtype=torch.float32)[:, None])


def test_dist_04_a_short_window_is_divided_like_a_whole_one():
    def trained(rank):
        return fit(DataLoader(torch.ones(6, 1)), accumulate_grad_batches=2).layer.weight.item()

    assert on_two_ranks(trained)[0] == -(1 + 0.5)


def test_dist_05_each_rank_has_the_same_weight():
    def trained(rank):
        return fit(iter([unequal_targets(rank)])).layer.weight.item()

    assert on_two_ranks(trained) == [-3, -3]


def test_dist_10_the_row_that_pads_a_share_is_counted():
    def evaluated(rank):
        return trainer().validate(Module(1.0), numbered(5), verbose=False)[0]["loss"]

    assert on_two_ranks(evaluated)[0] == pytest.approx(10 / 6)  # The mean is 2.


def seeded(rank, seeds):
    seed_everything(seeds[rank])
    module = fit(numbered(12))
    return module.rows, module.draws


def test_dist_11_ranks_with_their_own_seeds_share_rows():
    (first, _), (second, _) = on_two_ranks(seeded, (5, 6))

    assert set(first) & set(second)


def test_dist_12_ranks_with_one_seed_draw_the_same_numbers():
    (_, first), (_, second) = on_two_ranks(seeded, (5, 5))

    assert first == second


def test_dist_15_the_signal_handler_makes_a_collective_alone():
    def terminated(rank):
        fit(numbered(12), Module(on_batch=lambda: rank and os.kill(os.getpid(), signal.SIGTERM)))

    assert on_two_ranks(terminated, seconds=10) == [HUNG, HUNG]
