"""From a program to a file."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map

from mlconform_reference.exporter.errors import ExportError
from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.runtimes import Array
from mlconform_reference.exporter.subject import Program, Subject

_QUANTISED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]


class Converter:
    """It keeps what several formats share: capturing a large model takes most of the time."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._captured: dict[bool, torch.export.ExportedProgram] = {}
        self._onnx: dict[bool, Any] = {}

    def write(self, program: Program, kind: Format, path: Path) -> None:
        with _quiet():
            if kind.runtime == "torchscript":
                torch.jit.trace(program.module, _arguments(program, kind), check_trace=False).save(
                    path
                )
            elif kind.runtime == "pt2":
                _save_without_example(self._capture(program, kind), path)
            elif kind.is_int8:
                batches = self._subject.calibration()
                _quantise(self._to_onnx(program, kind), program, batches, path)
            else:
                self._to_onnx(program, kind).save(path)

    def _capture(self, program: Program, kind: Format) -> torch.export.ExportedProgram:
        if kind.is_caffe2 not in self._captured:
            shapes = torch.export.ShapesCollection()
            for tensor, info in zip(program.example, program.inputs, strict=True):
                varying = (axis for axis, size in enumerate(info.shape) if isinstance(size, str))
                shapes[tensor] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
            self._captured[kind.is_caffe2] = torch.export.export(
                program.module, _arguments(program, kind), dynamic_shapes=shapes
            )
        return self._captured[kind.is_caffe2]

    def _to_onnx(self, program: Program, kind: Format) -> Any:
        if kind.is_caffe2 not in self._onnx:
            self._onnx[kind.is_caffe2] = torch.onnx.export(
                self._capture(program, kind),
                input_names=[each.name for each in program.inputs],
                output_names=[each.name for each in program.outputs],
                dynamo=True,
                verbose=False,
            )
        return self._onnx[kind.is_caffe2]


def _arguments(program: Program, kind: Format) -> tuple[Any, ...]:
    return (list(program.example),) if kind.is_caffe2 else tuple(program.example)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converters warn of much that the comparison with the eager model settles."""
    level, root = logging.root.manager.disable, logging.getLogger()
    handlers = list(root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        root.handlers[:] = handlers  # The quantiser sets up logging if nobody has.


def _save_without_example(captured: torch.export.ExportedProgram, path: Path) -> None:
    """The example may be somebody's data. With none at all, a loaded program checks no sizes."""
    example = captured.example_inputs
    captured.example_inputs = tree_map(torch.zeros_like, example)
    try:
        torch.export.save(captured, path)
    finally:
        captured.example_inputs = example


def _quantise(model: Any, program: Program, batches: Sequence[Sequence[Array]], path: Path) -> None:
    import onnx
    from onnxruntime import quantization

    names = [each.name for each in program.inputs]
    feeds = (dict(zip(names, batch, strict=True)) for batch in batches)

    class Examples(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        model.save(source := Path(folder, "model.onnx"))
        quantization.quantize_static(
            source,
            path,
            Examples(),
            op_types_to_quantize=_QUANTISED,
            per_channel=True,
            # Weights of 7 bits, since sums of 8 overflow on processors without VNNI.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    weights = onnx.load(path).graph.initializer
    if not any(each.data_type == onnx.TensorProto.INT8 and len(each.dims) > 1 for each in weights):
        raise ExportError("The model has no float32 convolution or linear layer to quantise.")
