"""torchvision's Mask R-CNN through ONNX, in the way that torchvision documents."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from mlconform.contracts.exporter import Format, Request
from mlconform.targets._shared.awkward_layers import CallsPython
from mlconform.targets._shared.exporter_loaders import load_onnx
from mlconform.targets._shared.shapes_detector import ShapesDetector


class Onnx(ShapesDetector):
    packages = ("torchvision", "torch", "onnxruntime")
    formats = (Format("onnx", runtime=("onnxruntime",)),)
    # torchvision documents this export for one size only. The model halves an image of this one.
    example_sizes: Mapping[str, int] = {"height": 128, "width": 320}
    unexportable_layer = CallsPython
    load = staticmethod(load_onnx)

    def export(self, model: nn.Module, request: Request) -> Mapping[str, Path]:
        outputs = {"boxes": [0], "labels": [0], "scores": [0], "masks": [0]}
        torch.onnx.export(
            model,
            ([torch.from_numpy(request.example["image"])],),
            path := request.folder / "model.onnx",
            input_names=["image"],
            output_names=list(outputs),
            dynamic_axes=outputs,
            opset_version=17,
            dynamo=False,  # The default exporter fails on this model.
        )
        return {"onnx": path}
