"""Fill a folder with one format of a model, and see that it gives what the model gives."""

import contextlib
import copy
import importlib
import random
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mlconform_reference.ema.model_tensors import unwrapped
from mlconform_reference.exporter.any_module import AnyModule, Axes
from mlconform_reference.exporter.converters import Converter
from mlconform_reference.exporter.errors import ExportError
from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.manifest import Manifest, checksum, write_manifest
from mlconform_reference.exporter.predictor import load_predictor
from mlconform_reference.exporter.subject import Subject


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Without gradients, and with the caller's random numbers as they would have been."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A Transformer's fast path cannot be exported, and differs from the other at padded places.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class ArtifactWriter:
    def __init__(self, model: nn.Module, examples: Sequence[Any], axes: Axes) -> None:
        self._subject = _subject_for(model, examples, axes)
        self._converter = Converter(self._subject)

    def write(self, kind: Format, folder: Path) -> None:
        program, path = self._subject.program(kind), folder / kind.file
        self._converter.write(program, kind, path)
        makers = ["torch", *["onnxscript"] * (kind.runtime == "onnx")]
        manifest = Manifest(
            predictor_type=kind.name,
            inputs=program.inputs,
            outputs=program.outputs,
            outputs_schema=program.outputs_schema,
            conventions=program.conventions,
            runtime=_versions(_needs(kind, path)),
            exported_with=_versions(makers),
            files={each.name: checksum(each) for each in sorted(folder.iterdir())},
        )
        write_manifest(manifest, folder)
        if objection := self._subject.objection(load_predictor(folder), kind):
            raise ExportError(f"It differs from the eager model: {objection}.")


def _subject_for(model: nn.Module, examples: Sequence[Any], axes: Axes) -> Subject:
    if not isinstance(model, nn.Module):
        raise ExportError(f"The model is {model!r:.80}. Give an nn.Module.")
    try:
        model = copy.deepcopy(unwrapped(model)).cpu().eval().requires_grad_(False)
    except Exception as error:
        raise ExportError(f"Cannot copy the model: {error}") from error
    detection = sys.modules.get("torchvision.models.detection")
    if not detection or not isinstance(model, detection.MaskRCNN):
        return AnyModule(model, examples, axes)
    if axes:
        raise ExportError("A Mask R-CNN takes any height and width. Leave dynamic_axes out.")
    from mlconform_reference.exporter.mask_rcnn.detector import Detector

    return Detector(model, examples)


def _needs(kind: Format, path: Path) -> list[str]:
    if kind.runtime == "onnx":
        return ["onnxruntime"]
    # Both formats are archives, whose code names each operator with its library.
    with zipfile.ZipFile(path) as archive:
        code = (
            archive.read(name) for name in archive.namelist() if name.endswith((".py", ".json"))
        )
        return ["torch", *["torchvision"] * any(b"ops.torchvision." in text for text in code)]


def _versions(packages: Sequence[str]) -> dict[str, str]:
    return {name: str(importlib.import_module(name).__version__) for name in packages}
