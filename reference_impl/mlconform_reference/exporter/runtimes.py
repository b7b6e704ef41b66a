"""Load an artifact as a function from a list of arrays to a list of arrays."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlconform_reference.exporter.errors import (
    ArtifactError,
    ExportError,
    OtherBranch,
    Refusal,
    UnsupportedFormat,
)
from mlconform_reference.exporter.formats import Format, parse_format, require_runtime
from mlconform_reference.exporter.manifest import Manifest
from mlconform_reference.exporter.torch_speed import collecting_rarely, resolving_types_once

Array = NDArray[Any]
Run = Callable[[Sequence[Array]], list[Array]]

# What the checks in a trace raise. Stored artifacts contain these texts, so never change them.
OTHER_BRANCH = "For this input the model takes a branch at {} that the trace does not hold."
OTHER_NUMBER = "For this input the model gets a number at {} that the trace holds as a constant."


def load(folder: Path, manifest: Manifest, device: str) -> Run:
    kind = parse_format(manifest.predictor_type)
    require_runtime(kind.runtime, to_write=False)
    if device != "cpu" and kind.runtime != "pt2":
        raise UnsupportedFormat(f"{kind.name} runs on the CPU alone. For {device}, export pt2.")
    try:
        if kind.runtime == "onnx":
            return _load_onnx(folder / kind.file)
        return _load_torch(folder / kind.file, kind, "torchvision" in manifest.runtime, device)
    except ExportError:
        raise
    except Exception as error:
        versions = ", ".join(f"{name} {version}" for name, version in manifest.runtime.items())
        raise ArtifactError(
            f"Cannot load {folder / kind.file}, made for {versions}: {error}"
        ) from error


def _load_onnx(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.log_severity_level = 3  # It warns of each output whose rank it had not foreseen.
    # Idle threads would spin on the cores that resizing and pasting need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    silent = onnxruntime.RunOptions()
    silent.log_severity_level = 4  # It would print each error that it raises.
    return lambda arrays: list(session.run(None, dict(zip(names, arrays, strict=True)), silent))


def _load_torch(path: Path, kind: Format, has_vision_operators: bool, device: str) -> Run:
    import torch
    from torch.export.passes import move_to_device_pass

    if has_vision_operators:
        import torchvision  # noqa: F401 (it registers them)
    try:
        place = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ExportError(f"Cannot use the device {device!r}: {error}") from None
    with warnings.catch_warnings(action="ignore"), collecting_rarely(), path.open("rb") as file:
        if kind.runtime == "pt2":
            with resolving_types_once():
                module = move_to_device_pass(torch.export.load(file), place).module()
        else:
            module = torch.jit.load(file)

    def run(arrays: Sequence[Array]) -> list[Array]:
        # Copies, since a model may write into its input, and may return its own parameter.
        tensors = [torch.from_numpy(np.array(array, order="C")).to(place) for array in arrays]
        try:
            with torch.no_grad():
                outputs = module(tensors) if kind.is_caffe2 else module(*tensors)
        except Exception as error:
            _raise_a_traces_refusal(str(error))
            raise
        return [output.numpy(force=True).copy() for output in outputs]

    return run


def _raise_a_traces_refusal(traceback: str) -> None:
    for message, kind in ((OTHER_BRANCH, OtherBranch), (OTHER_NUMBER, Refusal)):
        if found := re.search(message.format(".+") + "$", traceback.rstrip()):
            raise kind(found[0]) from None
