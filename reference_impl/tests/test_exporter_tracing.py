"""What a TorchScript trace would keep as a constant."""

import math
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from exporter_models import Computes, assert_agrees, predictors_of
from mlconform_reference.exporter import ExportError, export

AXES = {"x": {0: "batch"}}


def through_a_view(x):
    peaks = torch.zeros(2)
    peaks[:1].copy_(x.max())
    return x * peaks[0].item()


def hides_the_error(x):
    try:
        return x * int(x.max())
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "lines_in"),
    [
        (lambda x: x / 255 if x.max() > 1.5 else x * 1, 0),
        (lambda x: x / x.abs().max().item(), 0),
        (lambda x: x[:, : int(x.abs().sum())], 0),
        (lambda x: x * float(x.abs().max()), 0),
        (lambda x: x * abs(x.tolist()[0][0]), 0),
        (lambda x: x * float(np.abs(x.numpy()).max()), 0),
        (lambda x: x * float(np.asarray(x).std()), 0),
        (lambda x: x * max(each.abs() for each in x[0]), 0),
        (lambda x: x * [1, 2][(x.max() > 5).long()], 0),
        (lambda x: x * torch.tensor([x.abs().max()]), 0),
        (lambda x: x * (1 if torch.equal(x, x.clamp(-5, 5)) else 2), 0),
        (lambda x: x * (2 if 7 in x else 1), 0),
        (through_a_view, 3),
        (hides_the_error, 2),
    ],
)
def test_values_that_reach_python_are_refused_by_their_line(tmp_path, function, lines_in):
    line = f"{__file__}:{function.__code__.co_firstlineno + lines_in}:"

    with pytest.raises(ExportError, match=f"values into Python at {re.escape(line)}"):
        export(Computes(function), [torch.ones(2, 4)], tmp_path, ["torchscript"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / len(x),
        lambda x: x / math.sqrt(x.shape[0]),
        lambda x: sum(row for row in x),
        lambda x: x * x.numel() / x.shape.numel(),
    ],
)
def test_a_varying_size_that_reaches_python_is_refused_by_its_line(tmp_path, function):
    line = f"test_exporter_tracing.py:{function.__code__.co_firstlineno}"

    with pytest.raises(ExportError, match=f"gets a number at {line}"):
        export(Computes(function), [torch.ones(3, 4)], tmp_path, ["torchscript"], dynamic_axes=AXES)


def packs(x, lstm):
    packed = rnn.pack_padded_sequence(x, (x[..., 0] > 0.3).sum(1) + 1, True, False)
    return lstm(packed)[1][0]


def reports(x):
    complaint = f"The shape is {x.shape}."
    torch._assert(x.dim() == 3, complaint + str(len(x)))
    print(x.shape, x.max().item())
    if len(x) > 1000:
        raise ValueError(complaint)
    return x + 1


def finds_its_own_mask_causal(x, encoder):
    return encoder(x, mask=nn.Transformer.generate_square_subsequent_mask(x.shape[1]))


@pytest.mark.parametrize(
    "model",
    [
        Computes(lambda x: x / math.sqrt(x.shape[-1])),
        Computes(lambda x: sum(column for column in x.permute(2, 0, 1))),
        Computes(lambda x: x + x.data.abs()),
        Computes(lambda x: x * float(torch.ones_like(x[0]).sum())),
        Computes(lambda x, line: x * line.bias[0].item(), nn.Linear(1, 1)),
        Computes(lambda x: x[:, : x.max().long() + 1].clamp(max=x.mean())),
        Computes(lambda x: torch.distributions.Normal(x, 2.0).log_prob(x * 2)),
        Computes(reports),
        Computes(packs, nn.LSTM(4, 4)),
        Computes(
            finds_its_own_mask_causal,
            nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
        ),
    ],
)
def test_a_sound_model_is_traced(tmp_path, model):
    torch.manual_seed(0)
    example, other = torch.rand(3, 6, 4), 3 * torch.rand(5, 6, 4)
    example[:, -1], other[:, -1] = 0, 0

    predictors = predictors_of(model, [example], tmp_path, ["torchscript"], dynamic_axes=AXES)

    assert_agrees(predictors["torchscript"], model, other)
    assert_agrees(predictors["torchscript"], model, other[:1])


def asserts(x):
    assert x.max() < 100
    return x + 1


def counts_outliers(x):
    return x + (1 if x[x > 100].numel() else 0)


@pytest.mark.parametrize("function", [asserts, counts_outliers])
def test_a_trace_refuses_the_input_that_would_go_another_way(tmp_path, function):
    model = Computes(function)

    predictor = predictors_of(model, [torch.ones(3)], tmp_path, ["torchscript"])["torchscript"]

    assert_agrees(predictor, model, torch.arange(3.0))
    with pytest.raises(ValueError, match=f"tracing.py:{function.__code__.co_firstlineno + 1} "):
        predictor(torch.full([3], 200.0))
