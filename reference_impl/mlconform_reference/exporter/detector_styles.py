"""Call a detector of either style on one image, and read its answer in one form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlconform_reference.exporter.manifest import TensorInfo
from mlconform_reference.exporter.runtimes import Array


class Detections(NamedTuple):
    boxes: Array
    classes: Array
    scores: Array
    masks: Array
    """[N, M, M]"""


def signature(
    *, is_caffe2: bool, classes: int, side: int
) -> tuple[list[TensorInfo], list[TensorInfo]]:
    def floats(name: str, *shape: int | str) -> TensorInfo:
        return TensorInfo(name, "float32", list(shape))

    boxes, scores = floats("boxes", "N", 4), floats("scores", "N")
    if is_caffe2:
        inputs = [floats("data", 1, 3, "height", "width"), floats("im_info", 1, 3)]
        masks = floats("masks", "N", classes, side, side)
        return inputs, [boxes, scores, floats("classes", "N"), masks]
    kinds, size = TensorInfo("classes", "int64", ["N"]), TensorInfo("image_size", "int64", [2])
    masks = floats("masks", "N", 1, side, side)
    return [floats("image", 3, "height", "width")], [boxes, kinds, masks, scores, size]


def inputs_for(image: Array, *, is_caffe2: bool) -> Sequence[Array]:
    if is_caffe2:
        return [image[None], np.array([[*image.shape[1:], 1]], np.float32)]
    return [image]


def detections_in(outputs: Mapping[str, Array], *, is_caffe2: bool) -> Detections:
    classes = outputs["classes"].astype(np.int64)
    masks = outputs["masks"][np.arange(len(classes)), classes if is_caffe2 else 0]
    return Detections(outputs["boxes"], classes, outputs["scores"], masks)
