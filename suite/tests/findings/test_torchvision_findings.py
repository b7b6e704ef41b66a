"""What goes wrong on each of torchvision's three ways to export, shown with torchvision alone."""

import pytest
import torch
from tiny_detector import IMAGE, through_onnx, through_script, through_trace
from torchvision.models.detection.transform import GeneralizedRCNNTransform

pytestmark = pytest.mark.parametrize("export", [through_script, through_trace, through_onnx])


class Resizes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = GeneralizedRCNNTransform(64, 256, [0.0] * 3, [1.0] * 3, size_divisible=1)

    def forward(self, images: list[torch.Tensor]):
        return self.transform(images)[0].tensors


def test_exp_19_the_image_is_resized_to_another_size(export):
    module, images = Resizes().eval(), [torch.ones(3, 41, 49)]

    assert module(images).shape[2] == 64
    assert export(module)(images).shape[2] == 63


class Drifted(torch.nn.Module):
    def forward(self, images: list[torch.Tensor]):
        return images[0] + (1 if torch.jit.is_scripting() or torch.jit.is_tracing() else 0)


def test_exp_30_a_wrong_artifact_raises_nothing(export):
    assert (Drifted()([IMAGE]) == IMAGE).all()
    assert (torch.as_tensor(export(Drifted())([IMAGE])) == IMAGE + 1).all()
