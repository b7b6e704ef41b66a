import os
import signal
import time

import pytest
import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from mlconform.targets._shared.reproductions.ranks import HUNG, on_two_ranks, weight


class Model(torch.nn.Module):
    """Its loss is the mean of its inputs, times a weight."""

    def __init__(self, on_batch):
        super().__init__()
        self.layer, self.on_batch, self.seen = weight(1.0), on_batch, []

    def forward(self, x, labels):
        self.seen.append((x.item() if x.numel() == 1 else None, torch.rand(()).item()))
        self.on_batch(len(self.seen))
        return {"loss": self.layer(x).mean()}


def rows(count):
    return [{"x": torch.tensor([float(n)]), "labels": 0} for n in range(count)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(8))


def trainer(folder, data, on_batch=lambda count: None, **options):
    fixed = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 1}
    arguments = TrainingArguments(folder, disable_tqdm=True, **fixed, **options)
    return Trainer(Model(on_batch), arguments, train_dataset=data)


def test_dist_10_the_rows_that_fill_the_last_batch_are_in_its_loss(tmp_path):
    def evaluated(rank):
        return trainer(tmp_path, None, per_device_eval_batch_size=2).evaluate(rows(5))["eval_loss"]

    # The fifth row, 4, is averaged with a copy of the first, 0. The mean is 2.
    assert on_two_ranks(evaluated)[0] == pytest.approx(1.6)


def trained(rank, folder, data, steps, **options):
    run = trainer(folder, data, max_steps=steps, **options)
    run.train(resume_from_checkpoint=get_last_checkpoint(folder))
    return run.model.seen, run.optimizer.state_dict()["state"][0]["step"].item()


def test_dist_12_all_ranks_draw_the_same_numbers(tmp_path):
    first, second = (
        [draw for _, draw in seen] for seen, _ in on_two_ranks(trained, tmp_path, rows(8), 2)
    )

    assert first == second


def test_dist_15_only_the_rank_that_got_sigterm_stops(tmp_path):
    def terminated(rank):
        def on_batch(count):
            if (rank, count) == (1, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

        trainer(tmp_path, rows(8), on_batch, max_steps=12, enable_jit_checkpoint=True).train()

    assert on_two_ranks(terminated, seconds=20) == [HUNG, HUNG]


def test_dist_17_a_stream_starts_again_after_its_first_pass(tmp_path):
    on_two_ranks(trained, tmp_path, Stream(), 5)

    ((row, _),), _ = on_two_ranks(trained, tmp_path, Stream(), 6)[0]

    assert row == 0  # Update 5 had it, and update 6 is due row 2.


def test_dist_20_an_unfinished_folder_is_taken_for_the_newest(tmp_path):
    on_two_ranks(trained, tmp_path, rows(8), 2)
    (tmp_path / "checkpoint-4").mkdir()

    assert "Can't find a valid checkpoint" in on_two_ranks(trained, tmp_path, rows(8), 6)[0]


def test_dist_20_a_missing_optimiser_file_is_passed_over(tmp_path):
    on_two_ranks(trained, tmp_path, rows(8), 2)
    (tmp_path / "checkpoint-2/optimizer.pt").unlink()

    assert on_two_ranks(trained, tmp_path, rows(8), 3)[0][1] == 1  # Adam's count, which is due 3.
