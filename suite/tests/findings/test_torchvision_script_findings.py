"""What a scripted detector does wrong besides, shown with torchvision alone."""

import pytest
import torch
from tiny_detector import IMAGE, detector


def test_exp_07_train_mode_is_saved(tmp_path):
    torch.jit.script(detector().train()).save(tmp_path / "model.jit")

    with pytest.raises(torch.jit.Error, match="training mode"):
        torch.jit.load(tmp_path / "model.jit")([IMAGE])
