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
    extent,
    is_at_least,
    suppress,
)

_NO_LOGIT = -1e30
_NO_SCORE = -1.0
_TIE_BREAK = 2.0**-45  # A million times this is less than a step of float32.


def propose(
    rpn: Any, batch: Tensor, features: Sequence[Tensor], limits: Tensor
) -> tuple[Tensor, Tensor]:
    padded_size = extent(batch)
    levels = zip(*rpn.head(list(features)), rpn.anchor_generator.cell_anchors, strict=True)
    found = (_level(rpn, padded_size, limits, *each) for each in levels)
    boxes, scores = (
        torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*found, strict=True)
    )
    best = _best(scores, min(rpn.post_nms_top_n(), len(features) * rpn.pre_nms_top_n()))
    return boxes.index_select(0, best), scores.index_select(0, best) > _NO_SCORE


def _best(scores: Tensor, count: int) -> Tensor:
    """Sure proposals all score exactly 1. Of equal ones the model takes the first, topk any."""
    places = torch.arange(scores.shape[0], dtype=torch.float64)
    return (scores.double() * (1 - _TIE_BREAK * places)).topk(count).indices


def _level(
    rpn: Any, padded_size: Tensor, limits: Tensor, logits: Tensor, deltas: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    """The best anchors of one feature map as boxes, with `_NO_SCORE` for those that are dropped."""
    count, per_cell, grid = rpn.pre_nms_top_n(), len(cell), extent(logits)
    # With padding, k need not depend on the image's size.
    padded = torch.cat([logits.permute(0, 2, 3, 1).reshape(-1), torch.full([count], _NO_LOGIT)])
    logits, places = padded.topk(count)
    is_real = logits > _NO_LOGIT
    places = places * is_real
    # Only the chosen anchors are made.
    cells, width = places // per_cell, grid[0]
    shifts = torch.stack([cells % width, cells // width] * 2, 1) * (padded_size // grid)
    anchors = shifts + cell.index_select(0, places % per_cell)
    deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4).index_select(0, places)
    boxes, scores = clip(decode(deltas, anchors, rpn.box_coder), limits), logits.sigmoid()
    is_real = is_real & is_at_least(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
    # With the lowest score, a box that is not real can suppress no real one.
    scores = after_spares(torch.where(is_real, scores, _NO_SCORE))
    kept = suppress(after_spares(boxes), scores, rpn.nms_thresh)
    scores = torch.full_like(scores, _NO_SCORE).scatter(0, kept, scores.index_select(0, kept))
    return boxes, scores[SPARE:]
