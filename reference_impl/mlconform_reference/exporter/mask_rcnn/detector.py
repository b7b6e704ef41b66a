"""A Mask R-CNN as a subject of export. Its eager side is torchvision's own code."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.image_list import ImageList

from mlconform_reference.exporter import images
from mlconform_reference.exporter.comparing import INT8_OVERLAP, count_matches
from mlconform_reference.exporter.detector_styles import Detections, inputs_for, signature
from mlconform_reference.exporter.errors import ExportError
from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.mask_rcnn.styles import Caffe2Style, TorchvisionStyle
from mlconform_reference.exporter.predictor import Predictor, detect_as_it_is
from mlconform_reference.exporter.runtimes import Array
from mlconform_reference.exporter.subject import Program, Subject

# Rounding can tip a score over a threshold, or a near tie in suppression.
_MATCHED = 0.95
_MATCHED_IN_INT8 = 0.8
# No multiple of a stride, and large enough that no level of a pyramid has a size of 1.
_TRACED_SIZE = (3, 261, 333)


def _read(example: Any) -> Array:
    try:
        return images.as_chw(example)
    except (OSError, TypeError, ValueError) as error:
        raise ExportError(f"Cannot use an example. {error}") from None


class Detector(Subject):
    def __init__(self, model: MaskRCNN, examples: Sequence[Any]) -> None:
        if model.roi_heads.has_keypoint() or {p.dtype for p in model.parameters()} != {
            torch.float32
        }:
            raise ExportError("A Mask R-CNN must be in float32, and have no keypoint head.")
        self._model, transform = model, model.transform
        self._resize = {
            "min_size": transform.min_size[-1],
            "max_size": transform.max_size,
            "fixed_size": transform.fixed_size and list(transform.fixed_size[::-1]),
        }
        originals = list(map(_read, examples))
        self._images = list(map(self._resized, originals))
        mirrored = np.ascontiguousarray(self._images[0][:, :, ::-1].transpose(0, 2, 1))
        try:
            # First on an ordinary size, from which the model infers its pyramid's scales for good.
            _, height, self._side = self._eager(np.zeros(_TRACED_SIZE, np.float32)).masks.shape
            self._trials = [(image, self._eager(image)) for image in (*self._images, mirrored)]
            is_ordinary = height == self._side and all(
                map(self._is_as_called, originals, self._trials)
            )
        except Exception as error:
            raise ExportError(
                f"The model must take RGB images and have a mask head. It raised {error!r}"
            ) from error
        if not is_ordinary:
            raise ExportError(
                "The model's masks are not square, or calling it gives other detections than its "
                "parts do. Its own forward, transform and hooks cannot be exported."
            )

    def _resized(self, planes: Array) -> Array:
        size = images.input_size(planes.shape[1], planes.shape[2], self._resize)
        return images.resize(planes, size)

    def _is_as_called(self, original: Array, trial: tuple[Array, Detections]) -> bool:
        image, parts = trial
        (found,) = self._model([torch.from_numpy(original)])
        ratios = np.divide(image.shape[:0:-1], original.shape[:0:-1])
        boxes, classes = found["boxes"].numpy() * np.tile(ratios, 2), found["labels"].numpy() - 1
        matched = count_matches(parts._replace(boxes=boxes, classes=classes), parts, is_int8=True)
        return matched >= _MATCHED_IN_INT8 * max(len(classes), len(parts.classes))

    def _eager(self, image: Array) -> Detections:
        """The model's own forward, without its resizing and pasting."""
        model, sizes = self._model, [image.shape[1:]]
        batch = model.transform.batch_images(
            [model.transform.normalize(torch.from_numpy(image))], model.transform.size_divisible
        )
        features = model.backbone(batch)
        features = {"0": features} if isinstance(features, torch.Tensor) else features
        proposals, _ = model.rpn(ImageList(batch, sizes), features)
        (found,), _ = model.roi_heads(features, proposals, sizes)
        parts = found["boxes"], found["labels"] - 1, found["scores"], found["masks"][:, 0]
        return Detections(*(part.numpy() for part in parts))

    def program(self, kind: Format) -> Program:
        module = (Caffe2Style if kind.is_caffe2 else TorchvisionStyle)(self._model).eval()
        blank = np.zeros(_TRACED_SIZE, np.float32)
        example = list(map(torch.from_numpy, inputs_for(blank, is_caffe2=kind.is_caffe2)))
        classes = module(example)[-1].shape[1] if kind.is_caffe2 else 1
        inputs, outputs = signature(is_caffe2=kind.is_caffe2, classes=classes, side=self._side)
        conventions = {
            "style": "caffe2" if kind.is_caffe2 else "torchvision",
            "channels": "RGB",
            "value_range": [0, 1],
            "box_format": "xyxy",
            "label_base": 0,
            "masks": "probabilities within the box",
            "resize": self._resize,
        }
        if kind.is_int8:
            conventions["int8"] = {"least_matched": _MATCHED_IN_INT8, "at_iou": INT8_OVERLAP}
        layout = {"type": "tuple", "items": [{"type": "tensor"}] * len(outputs)}
        return Program(module, example, inputs, outputs, layout, conventions)

    def calibration(self) -> Sequence[Sequence[Array]]:
        if not self._detections():
            raise ExportError("The model finds nothing in the examples, so int8 has no ranges.")
        return [[image] for image in self._images]

    def _detections(self) -> int:
        return sum(len(expected.classes) for _, expected in self._trials)

    def objection(self, predictor: Predictor, kind: Format) -> str | None:
        matched = found = 0
        for image, expected in self._trials:
            got = detect_as_it_is(predictor, image)
            matched += count_matches(got, expected, is_int8=kind.is_int8)
            found += len(got.classes)
        if not (due := self._detections()):
            warnings.warn(
                "The model finds nothing in the examples, so its heads went unchecked.",
                stacklevel=2,
            )
        if matched < (_MATCHED_IN_INT8 if kind.is_int8 else _MATCHED) * max(found, due):
            return f"{matched} of its {found} detections match the eager model's {due}"
        return None
