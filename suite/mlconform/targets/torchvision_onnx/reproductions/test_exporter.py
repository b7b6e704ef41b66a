"""What a detector in ONNX does wrong, shown with torchvision alone."""

import io

import onnxruntime
import pytest
import torch

from mlconform.targets._shared.reproductions.tiny_detector import (
    IMAGE,
    Boxes,
    Drifted,
    detector,
    selective_detector,
)


def through_onnx(module):
    file = io.BytesIO()
    torch.onnx.export(module, ([IMAGE],), file, input_names=["image"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda images: session.run(None, {"image": images[0].numpy()})[0]


def test_exp_06_a_frozen_part_is_put_in_train_mode():
    model = Boxes(detector()).train()
    model.model.backbone.eval()

    through_onnx(model)

    assert model.model.backbone.training


class Unsupported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.ReLU().eval()

    def forward(self, images):
        return torch.special.i0(self.frozen(images[0]))


def test_exp_06_a_failed_export_does_so_too():
    model = Unsupported()

    with pytest.raises(RuntimeError, match="aten::i0"):
        through_onnx(model)

    assert model.frozen.training


def test_exp_17_no_proposals_raise():
    model, black = Boxes(selective_detector()).eval(), [torch.zeros_like(IMAGE)]
    exported = through_onnx(model)

    assert len(exported([IMAGE])) == 2
    assert model(black).shape == (0, 4)
    with pytest.raises(Exception, match="Reshape"):
        exported(black)


def test_exp_30_a_wrong_artifact_raises_nothing():
    assert (Drifted()([IMAGE]) == IMAGE).all()
    assert (torch.as_tensor(through_onnx(Drifted())([IMAGE])) == IMAGE + 1).all()
