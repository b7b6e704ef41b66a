"""A full disk, weights in a file of their own, and artifacts of format 1."""

import contextlib
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from exporter_models import RUNTIMES, STORED, assert_agrees, predictors_of
from mlconform_reference.exporter import ExportError, export, load_predictor
from mlconform_reference.exporter.cli import main


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def external_data(monkeypatch):
    """As for a model of gigabytes."""
    save = torch.onnx.ONNXProgram.save
    monkeypatch.setattr(
        torch.onnx.ONNXProgram, "save", lambda *given: save(*given, external_data=True)
    )


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "is_external"),
    [*((name, False) for name in (*RUNTIMES, "onnx_int8")), ("onnx", True), ("onnx_int8", True)],
)
def test_a_full_disk_is_named_and_keeps_the_earlier_artifact(tmp_path, request, name, is_external):
    if is_external:
        request.getfixturevalue("external_data")
    export(nn.Linear(8, 8), [torch.rand(3, 8)], tmp_path, [name])
    before = contents(tmp_path)

    with files_of_at_most(3_000_000), pytest.raises(ExportError, match="disk: File too large"):
        export(nn.Linear(1000, 1000), [torch.rand(3, 1000)], tmp_path, [name])

    assert contents(tmp_path) == before


def test_the_command_fails_on_a_full_disk(tmp_path, capsys):
    np.savez(tmp_path / "x.npz", np.ones((2, 1000), np.float32))
    words = [f"--output-dir={tmp_path}", "--predictor-types", "pt2"]
    words += ["MODEL.BUILDER", "torch.nn:Linear", "INPUT.EXAMPLES", f"{tmp_path}/x.npz"]

    with files_of_at_most(3_000_000):
        status = main([*words, "MODEL.ARGUMENTS", "{in_features: 1000, out_features: 1000}"])

    assert status == 1
    assert "no room on the disk" in capsys.readouterr().err


@pytest.mark.usefixtures("external_data")
def test_weights_in_a_file_of_their_own(tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), torch.rand(9, 64)
    monkeypatch.chdir(tmp_path)
    Path("model.onnx.data").write_text("Another model's.")

    for _ in range(2):
        predictors = predictors_of(model, [x], "out", ["onnx", "onnx_int8"])

    for name, predictor in predictors.items():
        assert_agrees(predictor, model, x)
        assert list(predictor.manifest.files) == ["model.onnx", "model.onnx.data"]
        assert len(list(Path("out", name).iterdir())) == 3
    floats, int8 = (Path("out", name, "model.onnx.data").stat().st_size for name in predictors)
    assert int8 < floats / 3


@pytest.mark.parametrize("name", ["pt2", "onnx", "onnx_int8"])
def test_a_module_of_format_1_predicts(name):
    """It is x @ [[1, 3], [2, 4]] + [10, 20], with a dynamic batch."""
    predictor, x = load_predictor(STORED / "line" / name), np.array([[1, 0.5]], np.float32)

    for answer in (predictor(x), predictor(input=x)):
        np.testing.assert_allclose(answer, [[12, 25]], atol=0.3 if "int8" in name else 1e-6)
    with pytest.raises(ValueError, match="the model takes float32"):
        predictor(x.T)


class Scaled(nn.Module):
    def __init__(self, factor, constant):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.layers[1].running_mean.normal_()
        self.factor, self.constant = factor, torch.tensor(constant)

    def forward(self, x):
        return self.layers(x) * self.factor + self.constant


def test_a_translation_to_onnx_is_reused_only_for_other_weights(tmp_path, monkeypatch):
    translate, calls, translations = torch.onnx.export, [], []
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: calls.append(1) or translate(*a, **k))

    for factor, constant in ((2, 1.0), (2, 1.0), (3, 1.0), (3, 5.0)):
        model = Scaled(factor, constant).eval()
        predictor = predictors_of(model, [torch.rand(3, 4)], tmp_path, ["onnx"])["onnx"]
        assert_agrees(predictor, model, torch.rand(3, 4))
        translations.append(len(calls))

    assert translations == [1, 1, 2, 3]
