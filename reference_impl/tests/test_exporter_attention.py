"""Rows that may attend to nothing, and padded places."""

import pytest
import torch
from torch import nn

from exporter_models import RUNTIMES, assert_agrees, predictors_of
from mlconform_reference.exporter import ExportError, export

AXES = {name: {0: "batch", 1: "length"} for name in ("x", "is_padding")}


def additive(is_blocked, lowest=-torch.inf):
    return torch.zeros(is_blocked.shape).masked_fill(is_blocked, lowest)


class Attends(nn.Module):
    """Each way of masking, side by side. All but the last two are causal as well."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.heads = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, is_padding):
        attend = nn.functional.scaled_dot_product_attention
        is_later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        is_blocked = (is_later | is_padding[:, None])[:, None]
        heads = self.project(x).unflatten(2, (4, 2)).transpose(1, 2)
        shared = heads[:, :2]
        ways = [
            attend(heads, heads, heads, ~is_blocked),
            attend(heads, heads, heads, additive(is_blocked), scale=0.3),
            attend(heads, heads, heads, additive(is_blocked, torch.finfo().min)),
            attend(heads, shared, shared, ~is_blocked, enable_gqa=True),
            attend(heads, heads, heads, is_causal=True),
            attend(heads, heads, heads, ~is_padding[:, None, None]),
            attend(heads, heads, heads),
        ]
        layer, _ = self.heads(x, x, x, is_padding, need_weights=False, attn_mask=is_later)
        return torch.stack([layer, *(each.transpose(1, 2).flatten(2) for each in ways)])


def padding(*rows):
    return torch.tensor([[mark == "." for mark in row] for row in rows])


def test_a_row_that_may_attend_to_nothing(tmp_path):
    torch.manual_seed(0)
    model, example = Attends().eval(), (torch.rand(99, 9, 8), torch.zeros(99, 9, dtype=torch.bool))

    formats = [*RUNTIMES, "onnx_int8"]
    predictors = predictors_of(model, [example], tmp_path, formats, dynamic_axes=AXES)

    for predictor in predictors.values():
        for mask in (padding("..xxx", "xxxx.", "....."), padding(".xx"), padding("x")):
            assert_agrees(predictor, model, torch.rand(*mask.shape, 8), mask)


class Weighs(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, is_padding):
        return self.heads(x, x, x, is_padding)[0]


def test_where_torch_gives_nan_so_does_onnx(tmp_path):
    model, x, mask = Weighs().eval(), torch.rand(2, 3, 8), padding("xx.", "...")

    predictors = predictors_of(model, [(x, padding("xxx", "xx."))], tmp_path, ["onnx"])

    assert model(x, mask)[1].isnan().all()
    assert_agrees(predictors["onnx"], model, x, mask)


class Encodes(nn.Module):
    def __init__(self, pool, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.layers, self.pool = nn.TransformerEncoder(layer, 1, **options), pool

    def forward(self, x, is_padding):
        return self.pool(self.layers(x, src_key_padding_mask=is_padding))


@pytest.mark.parametrize(
    "model",
    [
        Encodes(lambda hidden: hidden),
        Encodes(lambda hidden: hidden[:, 0]),
        Encodes(lambda hidden: hidden.mean(1), enable_nested_tensor=False),
    ],
)
def test_an_encoder_with_one_answer(tmp_path, model):
    example = torch.rand(2, 5, 8), padding("xxx..", "xxxxx")

    predictors = predictors_of(model, [example], tmp_path, ["pt2"])

    assert torch.backends.mha.get_fastpath_enabled()
    assert_agrees(predictors["pt2"], model.eval(), *example)


def test_an_encoder_whose_padded_places_are_read_is_refused(tmp_path):
    example = torch.rand(2, 5, 8), padding("xxxxx", "xxxxx")

    with pytest.raises(ExportError, match="enable_nested_tensor=False"):
        export(Encodes(lambda hidden: hidden.mean(1)), [example], tmp_path, ["pt2"])
