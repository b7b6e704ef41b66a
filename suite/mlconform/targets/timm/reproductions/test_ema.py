"""What timm's ModelEmaV3 does wrong, shown with timm alone."""

import math

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn


def zeros(*names, size=2, dtype=torch.float32):
    return nn.ParameterDict([(name, torch.zeros(size, dtype=dtype)) for name in names])


@pytest.mark.parametrize("decay", [-0.1, 1.1, math.nan])
def test_ema_06_any_decay_is_accepted(decay):
    model = zeros("w")
    ema = ModelEmaV3(model, decay=decay)
    model.w.data.fill_(1)

    ema.update(model)

    assert not 0 <= ema.module.w[0] <= 1


def test_ema_08_a_tied_weight_is_updated_twice():
    model = zeros("embed")
    model["head"] = model["embed"]
    ema = ModelEmaV3(model, decay=0.9)
    model.embed.data.fill_(1)

    ema.update(model)

    assert ema.module.embed[0].item() == pytest.approx(1 - 0.9**2)


def test_ema_11_an_attention_mask_turns_nan():
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor(-math.inf))
    ema = ModelEmaV3(model, decay=0.9)

    ema.update(model)

    assert ema.module.mask.isnan()


def test_ema_12_a_complex_weight_is_copied():
    model = zeros("w", dtype=torch.complex64)
    ema = ModelEmaV3(model, decay=0.9)
    model.w.data.fill_(1j)

    ema.update(model)

    assert ema.module.w[0] == 1j


def test_ema_14_a_float16_average_never_moves():
    model = nn.ParameterList([torch.ones(1, dtype=torch.float16)])
    ema = ModelEmaV3(model, decay=0.999)
    model[0].data.fill_(1.25)

    for _ in range(1000):
        ema.update(model)

    assert ema.module[0] == 1


def test_ema_19_a_tensor_is_averaged_with_its_neighbour():
    model = zeros("first", "last")
    ema = ModelEmaV3(model, decay=0.5)
    del model["first"]
    model.last.data.fill_(1)

    ema.update(model)

    assert (ema.module.first[0], ema.module.last[0]) == (0.5, 0)


def test_ema_23_a_refused_load_changes_the_average():
    ema = ModelEmaV3(zeros("first", "last"))

    with pytest.raises(RuntimeError, match="Missing key"):
        ema.load_state_dict({"module.first": torch.ones(2)})

    assert ema.module.first[0] == 1


def test_ema_39_a_spectral_norm_no_longer_normalises():
    torch.manual_seed(0)
    model = nn.utils.spectral_norm(nn.Linear(16, 16, bias=False))
    ema = ModelEmaV3(model)

    for _ in range(100):
        model(torch.ones(16))
        ema.update(model)

    assert torch.linalg.matrix_norm(model.eval()(torch.eye(16)), 2) < 1.01
    assert torch.linalg.matrix_norm(ema(torch.eye(16)), 2) > 2


def test_ema_40_an_infinite_parameter_turns_nan():
    model = nn.ParameterList([torch.tensor([-math.inf])])
    ema = ModelEmaV3(model, decay=0.9)

    ema.update(model)

    assert ema.module[0].isnan()
