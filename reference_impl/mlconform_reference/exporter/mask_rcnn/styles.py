"""The two calling conventions. The model normalises and pads, and does not resize."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlconform_reference.exporter.mask_rcnn.boxes import size_of
from mlconform_reference.exporter.mask_rcnn.detections import detect, segment
from mlconform_reference.exporter.mask_rcnn.proposals import propose


class _Style(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def _normalised(self, batch: Tensor) -> Tensor:
        transform = self.model.transform
        mean, deviation = (
            torch.tensor(values, dtype=torch.float32).reshape(1, -1, 1, 1)
            for values in (transform.image_mean, transform.image_std)
        )
        return (batch - mean) / deviation

    def _infer(self, batch: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        model, step = self.model, self.model.transform.size_divisible
        height, width = batch.shape[2:]
        # In this form torch.export sees that no size is 0, and its graph is quicker to load.
        right, below = (((side - 1) // step + 1) * step - side for side in (width, height))
        batch = nn.functional.pad(batch, [0, right, 0, below])
        features = model.backbone(batch)
        features = {"0": features} if isinstance(features, Tensor) else features
        proposals, is_real = propose(model.rpn, batch, list(features.values()), size)
        boxes, scores, classes = detect(model.roi_heads, features, proposals, is_real, size)
        return boxes, scores, classes, segment(model.roi_heads, features, boxes)


class TorchvisionStyle(_Style):
    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        size = size_of(image[None])
        boxes, scores, classes, masks = self._infer(self._normalised(image[None]), size.float())
        own = classes[:, None, None, None].expand_as(masks[:, :1])
        return boxes, classes, masks.gather(1, own), scores, size


class Caffe2Style(_Style):
    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        data, info = inputs
        size = info[0, :2]
        rows, columns = (
            torch.ones_like(line).cumsum(0) for line in (data[0, 0, :, 0], data[0, 0, 0])
        )
        # The padding is 0 after normalisation, as torchvision's is.
        is_inside = (rows <= size[0])[:, None] & (columns <= size[1])
        boxes, scores, classes, masks = self._infer(self._normalised(data) * is_inside, size)
        return boxes, scores, classes.float(), masks
