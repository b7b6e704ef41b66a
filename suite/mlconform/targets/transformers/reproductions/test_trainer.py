"""What the Trainer does wrong in one process, shown with Transformers alone."""

import math

import pytest
import safetensors.torch
import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    """Its loss is the mean of its targets, times a weight. Each update takes that mean from it."""

    def __init__(self):
        super().__init__()
        self.weight, self.draws = torch.nn.Parameter(torch.ones(64)), []

    def forward(self, labels, num_items_in_batch=None, **loss_kwargs):
        if self.training:
            self.draws.append(torch.rand(()).item())
        targets = labels[labels != -100]
        return {"loss": self.weight[0] * targets.sum() / (num_items_in_batch or len(targets))}


def rows(*labels):
    return [{"labels": torch.tensor(each, dtype=torch.float32).reshape(-1)} for each in labels]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(1, 10, 100))


def trainer(folder, data=None, validation=None, **options):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        optim="sgd",
        learning_rate=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=1,
        disable_tqdm=True,
        **options,
    )
    return Trainer(Model(), arguments, train_dataset=data, eval_dataset=validation)


def train(folder, data, steps, **options):
    folder.mkdir(exist_ok=True)
    run = trainer(folder, data, max_steps=steps, **options)
    run.train(resume_from_checkpoint=get_last_checkpoint(folder))
    return run


def weight(folder, data, *stops):
    return [train(folder, data, steps) for steps in stops][-1].model.weight[0].item()


def test_trn_11_an_evaluation_changes_the_random_numbers_of_training(tmp_path):
    plain = train(tmp_path / "plain", rows(1, 1), 2).model.draws
    options = {"validation": rows(1), "eval_strategy": "steps", "eval_steps": 1}

    watched = train(tmp_path / "watched", rows(1, 1), 2, **options).model.draws

    assert watched[0] == plain[0]
    assert watched[1] != plain[1]


def test_trn_13_a_run_that_finished_in_mid_epoch_trains_on(tmp_path):
    test_trn_43_a_finished_run_makes_one_more_update(tmp_path)


def test_trn_15_a_stream_starts_again_after_its_first_pass(tmp_path):
    assert weight(tmp_path / "unbroken", Stream(), 5) == 1 - 111 - 1 - 10
    assert weight(tmp_path / "resumed", Stream(), 4, 5) == 1 - 111 - 1 - 1


def test_trn_17_an_unfinished_folder_is_taken_for_the_newest(tmp_path):
    train(tmp_path, rows(1), 1)
    (tmp_path / "checkpoint-2").mkdir()

    with pytest.raises(ValueError, match="Can't find a valid checkpoint"):
        train(tmp_path, rows(1), 3)


def test_trn_18_changed_bytes_are_loaded(tmp_path):
    saved = train(tmp_path, rows(2), 1).model.weight.detach().numpy()
    path = tmp_path / "checkpoint-1/model.safetensors"
    path.write_bytes(path.read_bytes().replace(saved.tobytes(), (5 * saved).tobytes()))

    assert weight(tmp_path, rows(2), 2) == -5 - 2


def test_trn_19_a_failed_save_prevents_a_restart(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("disk full")

    train(tmp_path, rows(1), 1)
    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", fail)
        with pytest.raises(OSError, match="disk full"):
            train(tmp_path, rows(1), 2)

    with pytest.raises(ValueError, match="Can't find a valid checkpoint"):
        train(tmp_path, rows(1), 2)


def test_trn_28_a_nan_is_trained_on_and_saved(tmp_path):
    train(tmp_path, rows(math.nan), 2)

    saved = safetensors.torch.load_file(tmp_path / "checkpoint-2/model.safetensors")

    assert saved["weight"][0].isnan()


def test_trn_40_the_evaluation_loss_is_a_mean_of_means(tmp_path):
    metrics = trainer(tmp_path).evaluate(rows([0, 0, 0], [8, -100, -100]))

    assert metrics["eval_loss"] == 4  # The mean of the four targets is 2.


def left_with_the_best(folder):
    # The weight falls with each step, so this loss rises, and the first step is the best.
    options = {"validation": rows(-1), "eval_strategy": "steps", "eval_steps": 1}
    train(folder, rows(1), 3, metric_for_best_model="loss", save_total_limit=1, **options)
    return sorted(path.name for path in folder.iterdir())


def test_trn_41_the_newest_checkpoint_is_deleted_for_the_best(tmp_path):
    assert left_with_the_best(tmp_path) == ["checkpoint-1"]


def test_trn_42_a_limit_of_one_loses_the_last_step_only_with_a_best(tmp_path):
    train(tmp_path / "plain", rows(1), 3, save_total_limit=1)

    assert (tmp_path / "plain/checkpoint-3").exists()
    assert "checkpoint-3" not in left_with_the_best(tmp_path / "best")


def test_trn_43_a_finished_run_makes_one_more_update(tmp_path):
    steps = [train(tmp_path, rows(1, 1, 1), 2).state.global_step for _ in range(2)]

    assert steps == [2, 3]


def test_trn_44_a_finished_run_repeats_the_first_row_of_a_stream(tmp_path):
    assert weight(tmp_path / "resumed", Stream(), 1, 3) == 1 - 1 - 10 - 100
    assert weight(tmp_path / "rerun", Stream(), 1, 1, 3) == 1 - 1 - 1 - 100


def test_trn_46_a_nan_loss_is_logged_as_zero(tmp_path):
    run = train(tmp_path, rows(math.nan), 1, logging_steps=1)

    assert run.state.log_history[0]["loss"] == 0


def test_trn_46_a_nan_is_left_out_of_the_evaluation_loss(tmp_path):
    assert trainer(tmp_path).evaluate(rows(3, math.nan))["eval_loss"] == 3
