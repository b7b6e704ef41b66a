"""Arithmetic on boxes as x1, y1, x2, y2."""

from typing import Any

import torch
from torch import Tensor

# torch.export assumes that a size which depends on data is at least 2, and the graph then asserts
# it. So such tensors start with two spare rows.
SPARE = 2


def decode(deltas: Tensor, boxes: Tensor, coder: Any) -> Tensor:
    """`boxes` broadcasts against `deltas`. `coder` is the model's, for its weights and limit."""
    deltas = deltas / torch.tensor(coder.weights, dtype=deltas.dtype)
    sizes = boxes[..., 2:] - boxes[..., :2]
    centres = deltas[..., :2] * sizes + (boxes[..., :2] + 0.5 * sizes)
    halves = 0.5 * (deltas[..., 2:].clamp(max=coder.bbox_xform_clip).exp() * sizes)
    return torch.cat([centres - halves, centres + halves], -1)


def clip(boxes: Tensor, size: Tensor) -> Tensor:
    """`size` is the image's height and width."""
    return torch.minimum(boxes.clamp(min=0), torch.stack([size[1], size[0], size[1], size[0]]))


def is_at_least(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= side) & (boxes[..., 3] - boxes[..., 1] >= side)


def size_of(batch: Tensor) -> Tensor:
    """The height and width of an NCHW tensor, as sums, which every exporter keeps dynamic."""
    lines = batch[0, 0, :, 0], batch[0, 0, 0]
    return torch.stack([torch.ones_like(line).sum() for line in lines]).long()


def where_true(flags: Tensor) -> Tensor:
    return _bounded(flags.nonzero()[:, 0])


def after_spares(rows: Tensor) -> Tensor:
    return torch.cat([torch.zeros([SPARE, *rows.shape[1:]], dtype=rows.dtype), rows])


def suppress(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The places of the boxes that stay, by falling score. Two must be empty, and so stay."""
    return _bounded(torch.ops.torchvision.nms(boxes, scores, threshold))


def _bounded(places: Tensor) -> Tensor:
    """Without a bound, the graph asserts one that is too large for ONNX's integers."""
    if torch.compiler.is_exporting():
        torch._check(places.shape[0] < 2**31)
    return places
