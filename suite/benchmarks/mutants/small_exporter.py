"""The reference exporter on a small classifier. A Mask R-CNN would take minutes for each mutant."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlconform import Device
from mlconform.contracts.exporter import (
    Format,
    Manifest,
    Predictor,
    RawPredictor,
    Request,
    TensorInfo,
)
from mlconform.targets.torch_export.exporter import TorchExport
from mlconform_reference.exporter import export, load_predictor


def load(name: str, path: Path, device: Device) -> Predictor:
    return load_predictor(path)


class SmallExporter(TorchExport):
    capabilities = frozenset({"manifest", "multi_format", "skip", "unexportable"})
    formats = (Format("pt2"),)
    load = staticmethod(load)

    def export(self, model: nn.Module, request: Request) -> Mapping[str, Path]:
        examples = [torch.from_numpy(request.example["images"])]
        options: dict[str, Any] = {"skip_if_fail": True} if request.skip_failures else {}
        return export(model, examples, request.folder, request.formats, **options).exported

    def manifest_file(self, name: str, path: Path) -> Path:
        return path / "predictor_info.json"

    def read_manifest(self, document: Any) -> Manifest:
        def tensors(side: str) -> list[TensorInfo]:
            listed = document[side]
            return [TensorInfo(**t | {"name": t["name"].removeprefix("output.")}) for t in listed]

        versions = document["exported_with"]
        return Manifest(outputs=tensors("outputs"), inputs=tensors("inputs"), versions=versions)

    def load_raw(self, name: str, path: Path) -> RawPredictor:
        predictor = load_predictor(path)
        return lambda arrays: list(predictor.run(*arrays).values())
