"""Convert a program to a TorchScript, pt2 or ONNX file."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.fx.config
from torch.utils._pytree import tree_map

from mlconform_reference.exporter.capturing import Capture
from mlconform_reference.exporter.exportable_model import Program
from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.full_disk import file_for_torch
from mlconform_reference.exporter.size_rules import Guard
from mlconform_reference.exporter.source_lines import Line
from mlconform_reference.exporter.torch_speed import collecting_rarely
from mlconform_reference.exporter.tracing import trace


class Converter:
    """Writes one program in any format. The formats share its capture and its ONNX conversion."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._general: tuple[Capture, list[Guard]] | None = None
        self._onnx: tuple[Any, list[Guard]] | Exception | None = None

    def write(self, kind: Format, path: Path) -> list[Guard]:
        """Return the guards on sizes under which the file computes what the program does."""
        with quiet(), _without_stack_traces(), collecting_rarely():
            if kind.runtime == "torchscript":
                return self._write_torchscript(path)
            if kind.runtime == "pt2":
                return self._write_pt2(path)
            model, guards = self._onnx_model()
            model.save(path)
            return guards

    def write_onnx_in_torchvision_style(self, path: Path) -> list[Guard]:
        """The program must be a Mask R-CNN in the Caffe2 style."""
        from mlconform_reference.exporter.mask_rcnn import onnx_styles

        with quiet(), _without_stack_traces(), collecting_rarely():
            caffe2, guards = self._onnx_model()
            torch.onnx.ONNXProgram(onnx_styles.torchvision_style(caffe2.model), None).save(path)
        return list(map(onnx_styles.on_the_image, guards))

    def _capture(self, *, is_general: bool) -> tuple[Capture, list[Guard]]:
        capture = Capture(self.program, is_general=is_general)
        return capture, capture.branch_guards() + capture.torch_guards()

    def _general_capture(self) -> tuple[Capture, list[Guard]]:
        self._general = self._general or self._capture(is_general=True)
        return self._general

    def _write_torchscript(self, path: Path) -> list[Guard]:
        guards: list[Guard] = []
        guarded: set[Line] = set()
        if any(isinstance(size, str) for each in self.program.inputs for size in each.shape):
            # Where torch.export fails, the trace checks every branch itself.
            with contextlib.suppress(Exception):
                capture, guards = self._general_capture()
                guarded = capture.branch_lines
        traced = trace(self.program, guarded)
        with path.open("wb") as file:
            torch.jit.save(traced, file)
        return guards

    def _write_pt2(self, path: Path) -> list[Guard]:
        if self.program.serves_sizes_of_1 or self._onnx:
            # torch's loader refuses a size of 1 in a general capture. And a conversion to ONNX
            # leaves its own assumptions about sizes in the capture that it was given.
            capture, guards = self._capture(is_general=not self.program.serves_sizes_of_1)
        else:
            capture, guards = self._general_capture()
        exported = capture.exported
        # The example may be private, so save zeros. With no example, torch would check no sizes.
        exported.example_inputs = tree_map(torch.zeros_like, exported.example_inputs)
        with file_for_torch(path) as file:
            torch.export.save(exported, file)
        return guards

    def _onnx_model(self) -> tuple[Any, list[Guard]]:
        if not self._onnx:
            try:
                self._onnx = self._convert_to_onnx()
            except Exception as error:  # The next ONNX format would fail alike, and as slowly.
                self._onnx = error
        if isinstance(self._onnx, Exception):
            raise self._onnx
        return self._onnx

    def _convert_to_onnx(self) -> tuple[Any, list[Guard]]:
        from mlconform_reference.exporter import onnx_conversion

        capture, guards = self._general_capture()
        model, later = onnx_conversion.convert(capture, self.program)
        return model, guards + [each for each in later if each not in guards]


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Recording one for each node is slow, and would put this machine's paths into the file."""
    before = getattr(torch.fx.config, "do_not_emit_stack_traces", False)  # torch 2.11 lacks it.
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the converters' warnings. The comparison with the eager model finds real problems."""
    level, root = logging.root.manager.disable, logging.getLogger()
    handlers = list(root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        root.handlers[:] = handlers  # The quantiser sets up logging if nobody has.
