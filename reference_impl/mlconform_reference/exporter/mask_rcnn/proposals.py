"""The region proposal stage. It gives a fixed number of boxes, and says which of them are real."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlconform_reference.exporter.mask_rcnn.boxes import (
    SPARE,
    after_spares,
    clip,
    decode,
    is_at_least,
    size_of,
    suppress,
)

_NO_LOGIT = -1e30
_NO_SCORE = -1.0


def propose(
    rpn: Any, batch: Tensor, features: Sequence[Tensor], size: Tensor
) -> tuple[Tensor, Tensor]:
    levels = zip(*rpn.head(list(features)), rpn.anchor_generator.cell_anchors, strict=True)
    boxes, scores = map(
        torch.cat, zip(*(_level(rpn, batch, size, *each) for each in levels), strict=True)
    )
    scores, best = scores.topk(min(rpn.post_nms_top_n(), len(features) * rpn.pre_nms_top_n()))
    return boxes[best], scores > _NO_SCORE


def _level(
    rpn: Any, batch: Tensor, size: Tensor, logits: Tensor, deltas: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    count, per_cell = rpn.pre_nms_top_n(), len(cell)
    grid = size_of(logits)
    strides = size_of(batch) // grid
    # With padding, k need not depend on the image's size.
    padded = torch.cat([logits[0].permute(1, 2, 0).reshape(-1), torch.full([count], _NO_LOGIT)])
    logits, places = padded.topk(count)
    is_real = logits > _NO_LOGIT
    places = places * is_real
    # Only the chosen anchors are made.
    kinds, cells = places % per_cell, places // per_cell
    shift_y, shift_x = cells // grid[1] * strides[0], cells % grid[1] * strides[1]
    anchors = torch.stack([shift_x, shift_y, shift_x, shift_y], 1).float() + cell.float()[kinds]
    deltas = deltas[0].permute(1, 2, 0).reshape(-1, 4)[places]
    boxes, scores = clip(decode(deltas, anchors, rpn.box_coder), size), logits.sigmoid()
    is_real = is_real & is_at_least(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
    # With the lowest score, a box that is not real can suppress no real one.
    scores = after_spares(torch.where(is_real, scores, _NO_SCORE))
    kept = suppress(after_spares(boxes), scores, rpn.nms_thresh)
    return boxes, torch.full_like(scores, _NO_SCORE).scatter(0, kept, scores[kept])[SPARE:]
