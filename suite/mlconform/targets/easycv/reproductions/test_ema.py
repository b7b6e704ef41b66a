"""What EasyCV's EMAHook does wrong, shown with EasyCV alone."""

import importlib
import logging
import math
import sys
import types

import easycv
import pytest
import torch
from easycv.runner import EVRunner
from torch import nn

# The real `easycv/hooks/__init__.py` imports modules that run `pip install`.
hooks = sys.modules.setdefault("easycv.hooks", types.ModuleType("easycv.hooks"))
hooks.__path__ = [f"{easycv.__path__[0]}/hooks"]
ema_hook = importlib.import_module("easycv.hooks.ema_hook")
OptimizerHook = importlib.import_module("easycv.hooks.optimizer_hook").OptimizerHook


def past_the_ramp(model, decay):
    return ema_hook.ModelEMA(model, decay, updates=100_000)


def make_runner(model, folder, accumulate=1):
    runner = EVRunner(
        model,
        lambda model, batch, train_mode: {"loss": model(batch).sum()},
        torch.optim.SGD(model.parameters(), lr=1),
        str(folder),
        logging.getLogger(__name__),
    )
    runner.register_hook(OptimizerHook(update_interval=accumulate))
    runner.register_hook(ema_hook.EMAHook(decay=0.99))
    return runner


def test_ema_05_a_constant_drifts():
    model = nn.ParameterList([torch.linspace(1, 2, 100)])
    ema = past_the_ramp(model, 0.9)

    ema.update(model)

    assert not torch.equal(ema.model[0], model[0])


@pytest.mark.parametrize("decay", [-0.1, 1.1, math.nan])
def test_ema_06_any_decay_is_accepted(decay):
    ema = past_the_ramp(nn.ParameterList([torch.zeros(1)]), decay)

    ema.update(nn.ParameterList([torch.ones(1)]))

    assert not 0 <= ema.model[0] <= 1


def test_ema_08_a_tied_weight_is_updated_twice():
    weight = nn.Parameter(torch.zeros(1))
    model = nn.ParameterList([weight, weight])
    ema = past_the_ramp(model, 0.9)
    weight.data.fill_(1)

    ema.update(model)

    assert ema.model[0].item() == pytest.approx(1 - 0.9**2)


def test_ema_12_a_complex_weight_never_moves():
    ema = past_the_ramp(nn.ParameterList([torch.tensor([0j])]), 0.9)

    ema.update(nn.ParameterList([torch.tensor([1j])]))

    assert ema.model[0] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ema_14_a_half_precision_average_never_moves(dtype):
    ema = past_the_ramp(nn.ParameterList([torch.ones(1, dtype=dtype)]), 0.999)

    for _ in range(1000):
        ema.update(nn.ParameterList([torch.full((1,), 1.25, dtype=dtype)]))

    assert ema.model[0] == 1


def test_ema_18_the_checkpoint_of_a_compiled_model_is_passed_over(tmp_path):
    compiled = torch.compile(nn.Linear(1, 1), backend="eager")
    make_runner(compiled, tmp_path).save_checkpoint(str(tmp_path), "last.pth")
    runner = make_runner(nn.Linear(1, 1), tmp_path)
    initial = runner.model.bias.item()

    runner.resume(str(tmp_path / "last.pth"))

    assert runner.model.bias.item() == initial != compiled.bias.item()


def test_ema_19_a_new_tensor_is_ignored_and_a_new_shape_broadcast():
    ema = past_the_ramp(nn.ParameterList([torch.zeros(2)]), 0.5)

    ema.update(nn.ParameterList([torch.ones(1), torch.ones(1)]))

    assert [tensor.tolist() for tensor in ema.model] == [[0.5, 0.5]]


def test_ema_21_training_resumes_from_the_average(tmp_path):
    first = make_runner(nn.Linear(1, 1), tmp_path)
    first.run([[torch.ones(1)] * 100], [("train", 1)], 1)
    first.save_checkpoint(str(tmp_path), "last.pth")
    second = make_runner(nn.Linear(1, 1), tmp_path)

    second.resume(str(tmp_path / "last.pth"))

    assert second.model.bias == first.ema.model.bias != first.model.bias


def test_ema_23_the_checkpoint_of_another_model_is_accepted(tmp_path):
    other = make_runner(nn.Linear(3, 1), tmp_path)
    other.save_checkpoint(str(tmp_path), "other.pth")
    runner = make_runner(nn.Linear(1, 1), tmp_path)

    runner.resume(str(tmp_path / "other.pth"))

    assert runner.model.bias == other.model.bias


def test_ema_28_it_updates_on_micro_batches_and_skipped_steps(tmp_path):
    runner = make_runner(nn.Linear(1, 1), tmp_path, accumulate=2)
    steps = []
    runner.optimizer.register_step_post_hook(lambda *_: steps.append(None))

    runner.run([torch.tensor([[1], [1], [math.nan], [math.nan]])], [("train", 1)], 1)

    assert (len(steps), runner.ema.updates) == (1, 4)


def test_ema_39_a_spectral_norm_no_longer_normalises():
    torch.manual_seed(0)
    model = nn.utils.spectral_norm(nn.Linear(16, 16, bias=False))
    ema, optimizer = past_the_ramp(model, 0.99), torch.optim.Adam(model.parameters(), 0.01)

    for inputs in torch.randn(600, 8, 16):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), 2 * inputs).backward()
        optimizer.step()
        ema.update(model)

    assert torch.linalg.matrix_norm(model.eval()(torch.eye(16)), 2) < 1.2
    assert torch.linalg.matrix_norm(ema.model(torch.eye(16)), 2) > 2
