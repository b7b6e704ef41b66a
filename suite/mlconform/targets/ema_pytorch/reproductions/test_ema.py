"""What ema-pytorch's EMA does wrong, shown with ema-pytorch alone."""

import math

import pytest
import torch
from ema_pytorch import EMA
from torch import nn


def zeros(*names, dtype=torch.float32):
    return nn.ParameterDict([(name, torch.zeros(2, dtype=dtype)) for name in names])


def updated(model, times, **options):
    ema = EMA(model, update_every=1, update_after_step=0, **options)
    for _ in range(times):
        ema.update()
    return ema


def test_ema_06_a_negative_decay_overshoots():
    model = zeros("w")
    ema = updated(model, 1, beta=-0.5)
    model.w.data.fill_(1)

    ema.update()

    assert ema.ema_model.w[0] == 1.5


def test_ema_11_an_attention_mask_turns_nan():
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor(-math.inf))

    assert updated(model, 2).ema_model.mask.isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ema_14_a_half_precision_average_never_moves(dtype):
    model = zeros("w", dtype=dtype)
    model.w.data.fill_(1)
    ema = updated(model, 1, beta=0.999, min_value=0.999)
    model.w.data.fill_(1.25)

    for _ in range(1000):
        ema.update()

    assert ema.ema_model.w[0] == 1


def test_ema_19_a_tensor_is_averaged_with_its_neighbour():
    model = zeros("first", "last")
    ema = updated(model, 1, beta=0.25)
    del model["first"]
    model.last.data.fill_(1)

    ema.update()

    assert (ema.ema_model.first[0], ema.ema_model.last[0]) == (0.75, 0)


def test_ema_23_a_refused_load_changes_the_average():
    other = zeros("first")
    other.first.data.fill_(1)
    ema = EMA(zeros("first", "last"))

    with pytest.raises(RuntimeError, match="Missing key"):
        ema.load_state_dict(EMA(other).state_dict())

    assert ema.ema_model.first[0] == 1


def test_ema_39_a_spectral_norm_no_longer_normalises():
    torch.manual_seed(0)
    model = nn.utils.spectral_norm(nn.Linear(16, 16, bias=False))
    ema = updated(model, 1, min_value=0.9999)

    for _ in range(100):
        model(torch.ones(16))
        ema.update()
    ema.eval()

    assert torch.linalg.matrix_norm(model.eval()(torch.eye(16)), 2) < 1.01
    assert torch.linalg.matrix_norm(ema(torch.eye(16)), 2) > 2


def test_ema_40_an_infinite_parameter_turns_nan():
    model = nn.ParameterList([torch.tensor([-math.inf])])

    assert updated(model, 2).ema_model[0].isnan()
