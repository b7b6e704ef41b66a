"""What diffusers' EMAModel does wrong, shown with diffusers alone."""

import math

import pytest
import torch
from diffusers.training_utils import EMAModel
from torch import nn


def weights(*values, dtype=torch.float32):
    return [nn.Parameter(torch.tensor([value], dtype=dtype)) for value in values]


@pytest.mark.parametrize(("decay", "used"), [(-0.1, 0), (1.1, 2 / 11), (math.nan, 2 / 11)])
def test_ema_06_any_decay_is_accepted_and_silently_replaced(decay, used):
    ema = EMAModel(weights(0), decay=decay)

    ema.step(weights(0))
    ema.step(weights(1))

    assert ema.cur_decay_value == used


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ema_14_a_half_precision_average_never_moves(dtype):
    ema = EMAModel(weights(1, dtype=dtype), decay=0.999)
    ema.load_state_dict({"optimization_step": 10_000})

    for _ in range(1000):
        ema.step(weights(1.25, dtype=dtype))

    assert ema.shadow_params[0] == 1


def test_ema_19_a_tensor_is_averaged_with_its_neighbour():
    first, last = weights(0, 1)
    ema = EMAModel([first, last])

    ema.step([last])

    assert ema.shadow_params[0] == 1


def test_ema_23_the_state_of_another_model_is_accepted():
    ema = EMAModel(weights(0, 1))

    ema.load_state_dict(EMAModel(nn.Linear(3, 3, bias=False).parameters()).state_dict())

    assert [tensor.shape for tensor in ema.shadow_params] == [(3, 3)]


def test_ema_26_a_nested_swap_loses_the_live_weights():
    live = weights(5)
    ema = EMAModel(weights(0))

    for _ in ("outer", "inner"):
        ema.store(live)
        ema.copy_to(live)
    ema.restore(live)
    with pytest.raises(RuntimeError, match="no `store"):
        ema.restore(live)

    assert live[0] == 0


def test_ema_40_an_infinite_parameter_turns_nan():
    ema = EMAModel(weights(-math.inf))

    ema.step(weights(-math.inf))

    assert ema.shadow_params[0].isnan()
