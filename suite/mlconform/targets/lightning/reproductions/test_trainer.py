"""What Lightning's Trainer does wrong, shown with Lightning alone."""

import math
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader, IterableDataset


class Model(LightningModule):
    """Each update takes its batch from the weight."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(64))

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def validation_step(self, batch):
        self.log("weight", self.weight[0])

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=1)


def trainer(folder=None, every=1, more=(), **options):
    savers = [ModelCheckpoint(folder, every_n_train_steps=every, save_last=True)] if folder else []
    savers += more
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(each, ModelCheckpoint) for each in savers)
    return Trainer(
        accelerator="cpu", callbacks=savers, enable_checkpointing=saves, **quiet, **options
    )


def fit(folder, inputs, steps, every=1):
    trainer(folder, every, max_steps=steps).fit(
        model := Model(), DataLoader(inputs), ckpt_path="last"
    )
    return model.weight[0].item()


def last(folder):
    return torch.load(folder / "last.ckpt")


def test_trn_12_the_last_checkpoint_is_not_of_the_last_step(tmp_path):
    fit(tmp_path, [1.0] * 10, steps=7, every=3)

    assert last(tmp_path)["global_step"] == 6


def test_trn_15_the_data_starts_again(tmp_path):
    fit(tmp_path, [1.0, 10.0, 100.0], steps=1)

    assert fit(tmp_path, [1.0, 10.0, 100.0], steps=2) == -2


def test_trn_18_changed_bytes_are_loaded(tmp_path):
    fit(tmp_path, [1.0], steps=1)
    saved, path = last(tmp_path)["state_dict"]["weight"].numpy(), tmp_path / "last.ckpt"
    path.write_bytes(path.read_bytes().replace(saved.tobytes(), (5 * saved).tobytes()))

    assert fit(tmp_path, [1.0], steps=1) == -5


def test_trn_24_an_empty_folder_is_evaluated(tmp_path):
    with pytest.warns(UserWarning, match="no last checkpoint"):
        results = trainer(tmp_path).validate(Model(), DataLoader([1.0]), "last", verbose=False)

    assert results == [{"weight": 0}]


def on_two_ranks(folder, step, batches):
    """What validation logs on two ranks, if `step` is an expression of `self` and `batch`."""
    program = f"""
        import os, torch, lightning.pytorch as lightning

        class Mean(lightning.LightningModule):
            def validation_step(self, batch):
                self.log("mean", {step}, sync_dist=True)

        # As torchrun would start it, with a store that needs no port.
        rank = os.fork() and 1
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo")
        store = "file://" + os.getcwd() + "/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        lightning.seed_everything(0, verbose=False)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False
        )
        (logs,) = trainer.validate(Mean(), torch.utils.data.DataLoader({batches}), verbose=False)
        if rank:
            os.wait()
            print(logs["mean"])
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert run.stdout, run.stderr
    return float(run.stdout)


def test_trn_27_two_ranks_count_an_example_twice(tmp_path):
    assert on_two_ranks(tmp_path, "batch.mean()", [6.0, 0.0, 0.0]) == 3  # the mean is 2


def test_trn_28_a_nan_is_trained_on_and_saved(tmp_path):
    assert math.isnan(fit(tmp_path, [1.0, math.nan, 1.0], steps=3))
    assert last(tmp_path)["state_dict"]["weight"].isnan().all()


def test_trn_31_an_empty_iterable_never_ends():
    class Empty(IterableDataset):
        def __iter__(self):
            return iter(())

    def give_up(fitter, model):
        if fitter.current_epoch == 100:
            raise TimeoutError

    fitter = trainer(more=[LambdaCallback(on_train_epoch_end=give_up)], max_steps=1)

    with pytest.raises(TimeoutError):
        fitter.fit(Model(), DataLoader(Empty()))


def best_step(folder, stops, interval):
    for steps in stops:
        # The weight falls with each step, so the first validation is the best.
        best = ModelCheckpoint(folder / "best", monitor="weight", mode="max")
        fitter = trainer(folder, more=[best], max_steps=steps, val_check_interval=interval)
        fitter.fit(Model(), DataLoader([1.0] * 8), DataLoader([1.0]), ckpt_path="last")
    return torch.load(best.best_model_path)["global_step"]


def test_trn_41_a_worse_step_becomes_the_best_after_a_restart(tmp_path):
    assert best_step(tmp_path, [1, 2], interval=1) == 2


def newest_two(folder):
    return ModelCheckpoint(
        folder, "{step}", monitor="step", mode="max", save_top_k=2, every_n_train_steps=2
    )


def test_trn_42_a_save_waits_for_a_validation_that_never_comes(tmp_path):
    options = {"val_check_interval": 3, "check_val_every_n_epoch": None}
    fitter = trainer(more=[newest_two(tmp_path)], max_steps=4, **options)

    fitter.fit(Model(), DataLoader([1.0] * 4), DataLoader([1.0]))

    assert [path.name for path in tmp_path.iterdir()] == ["step=2.ckpt"]


def test_trn_42_a_slow_writer_keeps_every_checkpoint(tmp_path):
    has_trained = threading.Event()

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            has_trained.wait()
            super().save_checkpoint(*arguments, **options)

    more = [newest_two(tmp_path), LambdaCallback(on_train_end=lambda *_: has_trained.set())]
    fitter = trainer(more=more, max_steps=8, plugins=[AsyncCheckpointIO(Slow())])

    fitter.fit(Model(), DataLoader([1.0] * 10))

    assert len(list(tmp_path.iterdir())) == 4


def test_trn_43_a_restart_changes_which_step_is_the_best(tmp_path):
    assert best_step(tmp_path / "unbroken", [4], interval=2) == 2
    assert best_step(tmp_path / "resumed", [2, 4], interval=2) == 4


def test_trn_54_two_ranks_draw_the_same_mask(tmp_path):
    masks = "self.all_gather(torch.nn.functional.dropout(torch.ones(64)))"

    assert on_two_ranks(tmp_path, f"{masks}.std(dim=0).max()", [0.0, 0.0]) == 0
