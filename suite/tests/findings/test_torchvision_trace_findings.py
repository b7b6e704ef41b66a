"""What a traced detector does wrong besides, shown with torchvision alone."""

import pytest
import torch
from tiny_detector import IMAGE, Boxes, detector, selective_detector, through_trace


class InPython(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values + 1


def test_exp_05_a_failed_save_destroys_the_earlier_file(tmp_path):
    torch.jit.trace(torch.nn.ReLU(), IMAGE).save(path := tmp_path / "model.jit")
    torch.jit.load(path)

    with pytest.raises(RuntimeError, match="Python function"):
        torch.jit.trace(lambda values: InPython.apply(values), IMAGE).save(str(path))

    with pytest.raises(RuntimeError, match="PytorchStreamReader"):
        torch.jit.load(path)


def test_exp_17_no_proposals_raise():
    model, black = Boxes(selective_detector()), [torch.zeros_like(IMAGE)]
    traced = through_trace(model)

    assert len(traced([IMAGE])) == 2
    assert model(black).shape == (0, 4)
    with pytest.raises(RuntimeError, match="cannot reshape tensor of 0 elements"):
        traced(black)


def test_exp_23_bytes_are_accepted():
    model, images = Boxes(detector()), [(255 * IMAGE).byte()]

    with pytest.raises(TypeError):
        model(images)
    assert through_trace(model)(images).shape[1:] == (4,)
