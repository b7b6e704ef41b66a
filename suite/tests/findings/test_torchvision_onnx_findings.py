"""What a detector in ONNX does wrong besides, shown with torchvision alone."""

import pytest
import torch
from tiny_detector import IMAGE, Boxes, detector, selective_detector, through_onnx


def test_exp_06_a_frozen_part_is_put_in_train_mode():
    model = Boxes(detector()).train()
    model.model.backbone.eval()

    through_onnx(model)

    assert model.model.backbone.training


def test_exp_17_no_proposals_raise():
    model, black = Boxes(selective_detector()).eval(), [torch.zeros_like(IMAGE)]
    exported = through_onnx(model)

    assert len(exported([IMAGE])) == 2
    assert model(black).shape == (0, 4)
    with pytest.raises(Exception, match="Reshape"):
        exported(black)
