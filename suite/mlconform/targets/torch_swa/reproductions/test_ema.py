"""What PyTorch's AveragedModel does wrong, shown with torch alone."""

import math

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def started(model, decay):
    """An average past its first update, which is a copy."""
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    ema.update_parameters(model)
    return ema


def test_ema_06_a_nan_decay_is_accepted():
    model = nn.Linear(1, 1)
    ema = started(model, math.nan)

    ema.update_parameters(model)

    assert ema.module.weight.isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ema_14_a_half_precision_average_never_moves(dtype):
    model = nn.ParameterList([torch.ones(1, dtype=dtype)])
    ema = started(model, 0.999)
    model[0].data.fill_(1.25)

    for _ in range(1000):
        ema.update_parameters(model)

    assert ema.module[0] == 1


def test_ema_19_a_tensor_is_averaged_with_its_neighbour():
    model = nn.ParameterDict([("first", torch.zeros(1)), ("last", torch.ones(1))])
    ema = started(model, 0.5)
    del model["first"]

    ema.update_parameters(model)

    assert ema.module.first == 0.5


def test_ema_23_a_refused_load_changes_the_average():
    ema = started(nn.Linear(1, 1), 0.9)

    with pytest.raises(RuntimeError, match="Missing key"):
        ema.load_state_dict({"module.bias": torch.tensor([7.0])})

    assert ema.module.bias == 7


def test_ema_40_an_infinite_parameter_turns_nan():
    model = nn.ParameterList([torch.tensor([-math.inf])])
    ema = started(model, 0.9)

    ema.update_parameters(model)

    assert ema.module[0].isnan()
