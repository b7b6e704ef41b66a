"""What MMEngine's EMAHook does wrong, shown with MMEngine alone."""

import pickle
import uuid

import pytest
import torch
from mmengine.hooks import EMAHook
from mmengine.model import BaseModel, ExponentialMovingAverage
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader


class Model(BaseModel):
    def __init__(self, name="weight"):
        super().__init__()
        self.register_parameter(name, nn.Parameter(torch.zeros(1)))
        self.validation_actions = []

    def forward(self, inputs, mode):
        if mode == "loss":
            return {"loss": -next(self.parameters()).sum()}
        if self.validation_actions:
            self.validation_actions.pop(0)()
        return [{}]


def trained(model, folder, accumulate=1, **options):
    """A runner after four batches, each of gradient -1, and its hook."""
    hook = EMAHook(momentum=0.5)
    runner = Runner(
        model,
        str(folder),
        train_dataloader=DataLoader([[0]] * 4),
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 1}, "accumulative_counts": accumulate},
        train_cfg={"by_epoch": True, "max_epochs": 1, "val_begin": 2},
        val_dataloader=DataLoader([[0]]),
        val_evaluator=[],
        val_cfg={},
        custom_hooks=[hook],
        experiment_name=uuid.uuid4().hex,
        **options,
    )
    runner.train()
    return runner, hook


def started(*tensors, momentum):
    """An average past its first update, which is a copy."""
    model = nn.ParameterList(tensors)
    ema = ExponentialMovingAverage(model, momentum)
    ema.update_parameters(model)
    return ema


def test_ema_12_a_complex_weight_never_moves():
    ema = started(torch.tensor([0j]), momentum=0.1)

    ema.update_parameters(nn.ParameterList([torch.tensor([1j])]))

    assert ema.module[0] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ema_14_a_half_precision_average_never_moves(dtype):
    ema = started(torch.ones(1, dtype=dtype), momentum=0.001)

    for _ in range(1000):
        ema.update_parameters(nn.ParameterList([torch.full((1,), 1.25, dtype=dtype)]))

    assert ema.module[0] == 1


def test_ema_18_the_checkpoint_of_a_compiled_model_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    trained(torch.compile(Model(), backend="eager"), tmp_path)

    runner, hook = trained(Model(), tmp_path, resume=True)

    assert (runner.iter, hook.ema_model.module.weight) == (4, 0)


def test_ema_19_a_new_tensor_is_ignored_and_a_new_shape_broadcast():
    ema = started(torch.zeros(2), momentum=0.5)

    ema.update_parameters(nn.ParameterList([torch.ones(1), torch.ones(1)]))

    assert [tensor.tolist() for tensor in ema.module] == [[0.5, 0.5]]


def test_ema_21_it_cannot_read_its_own_checkpoint(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", raising=False)
    trained(Model(), tmp_path)

    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        trained(Model(), tmp_path, resume=True)


def test_ema_23_the_checkpoint_of_another_model_is_accepted(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    trained(Model("other"), tmp_path)

    runner, hook = trained(Model(), tmp_path, resume=True)

    assert (runner.iter, hook.ema_model.steps, hook.ema_model.module.weight) == (4, 4, 0)


def test_ema_25_an_exception_leaves_the_average_in_the_model(tmp_path):
    runner, _ = trained(Model(), tmp_path)
    assert runner.model.weight == 4
    runner.model.validation_actions = [lambda: 1 / 0]

    with pytest.raises(ZeroDivisionError):
        runner.val_loop.run()

    assert runner.model.weight == 3.125


def test_ema_26_a_nested_validation_sees_the_live_weights(tmp_path):
    runner, _ = trained(Model(), tmp_path)
    seen = []
    runner.model.validation_actions = [
        runner.val_loop.run,
        lambda: seen.append(runner.model.weight.item()),
    ]

    runner.val_loop.run()

    assert seen == [4]


def test_ema_28_it_updates_on_micro_batches(tmp_path):
    runner, hook = trained(Model(), tmp_path, accumulate=4)

    assert (runner.model.weight, hook.ema_model.steps) == (1, 4)


def test_ema_34_a_checkpoint_from_validation_has_the_weights_exchanged(tmp_path):
    runner, _ = trained(Model(), tmp_path)
    runner.model.validation_actions = [lambda: runner.save_checkpoint(str(tmp_path), "during.pth")]

    runner.val_loop.run()

    saved = (
        torch.load(tmp_path / name, weights_only=False) for name in ("epoch_1.pth", "during.pth")
    )
    assert [checkpoint["state_dict"]["weight"].item() for checkpoint in saved] == [3.125, 4]


def test_ema_40_an_infinite_parameter_turns_nan():
    ema = started(torch.tensor([-torch.inf]), momentum=0.1)

    ema.update_parameters(nn.ParameterList([torch.tensor([-torch.inf])]))

    assert ema.module[0].isnan()
