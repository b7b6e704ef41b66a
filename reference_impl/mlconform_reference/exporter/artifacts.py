"""Fill a folder with one format of a model, and see that it gives what the model gives."""

import contextlib
import copy
import dataclasses
import importlib
import random
import shutil
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mlconform_reference.ema.model_tensors import unwrapped
from mlconform_reference.exporter import runtimes
from mlconform_reference.exporter.any_module import AnyModule, Axes
from mlconform_reference.exporter.converters import Converter, quiet
from mlconform_reference.exporter.errors import ExportError, Refusal
from mlconform_reference.exporter.formats import Format, parse_format
from mlconform_reference.exporter.manifest import Manifest, checksum, write_manifest
from mlconform_reference.exporter.padded_places import fast_path
from mlconform_reference.exporter.predictor import Predictor
from mlconform_reference.exporter.subject import Subject


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Without gradients, and with the caller's random numbers as they would have been."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            fast_path(is_enabled=False),  # A Transformer's cannot be exported.
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class ArtifactWriter:
    def __init__(self, model: nn.Module, examples: Sequence[Any], axes: Axes) -> None:
        self._subject = _subject_for(model, examples, axes)
        self._converters: dict[bool, Converter] = {}

    def write(self, kind: Format, folder: Path) -> None:
        manifest = (self._write_int8 if kind.is_int8 else self._write_floats)(kind, folder)
        files = {each.name: checksum(each) for each in sorted(folder.iterdir())}
        write_manifest(dataclasses.replace(manifest, files=files), folder)

    def _write_floats(self, kind: Format, folder: Path) -> Manifest:
        if kind.is_caffe2 not in self._converters:
            program = self._subject.program(is_caffe2=kind.is_caffe2)
            self._converters[kind.is_caffe2] = Converter(program)
        converter, path = self._converters[kind.is_caffe2], folder / kind.file
        program, guards = converter.program, converter.write(kind, path)
        makers = ["torch", *["onnxscript"] * (kind.runtime == "onnx")]
        manifest = Manifest(
            predictor_type=kind.name,
            inputs=program.inputs,
            inputs_schema=program.inputs_schema,
            sizes=None,
            outputs=program.outputs,
            outputs_schema=program.outputs_schema,
            conventions=self._subject.conventions(kind),
            runtime=_versions(_needs(kind, path)),
            exported_with=_versions(makers),
            files={},
        )
        run = runtimes.load(folder, manifest, "cpu")
        sizes = self._subject.size_rules(Predictor(manifest, run), guards, program)
        manifest = dataclasses.replace(manifest, sizes=sizes)
        self._compare(Predictor(manifest, run), kind)
        return manifest

    def _write_int8(self, kind: Format, folder: Path) -> Manifest:
        """Only the floats are exact enough to show at which sizes the graph is right."""
        from mlconform_reference.exporter.quantising import quantise

        (source := folder / "floats").mkdir()
        manifest = dataclasses.replace(
            self._write_floats(parse_format(kind.runtime), source),
            predictor_type=kind.name,
            conventions=self._subject.conventions(kind),
        )
        names = [each.name for each in manifest.inputs]
        assert manifest.sizes
        batches = self._subject.calibration(manifest.sizes)
        feeds = (dict(zip(names, batch, strict=True)) for batch in batches)
        with quiet():
            quantise(source / kind.file, feeds, folder / kind.file)
        shutil.rmtree(source)
        self._compare(Predictor(manifest, runtimes.load(folder, manifest, "cpu")), kind)
        return manifest

    def _compare(self, predictor: Predictor, kind: Format) -> None:
        try:
            objection = self._subject.objection(predictor, kind)
        except Refusal as error:
            raise ExportError(f"It refuses an input that the model takes. {error}") from None
        if objection:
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
