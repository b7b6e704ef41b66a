"""From a program to a file, and the guards on sizes under which that file is the program."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map

from mlconform_reference.exporter.capturing import Capture
from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.full_disk import file_for_torch
from mlconform_reference.exporter.model_lines import Line
from mlconform_reference.exporter.size_rules import Guard
from mlconform_reference.exporter.subject import Program
from mlconform_reference.exporter.tracing import trace


class Converter:
    """It keeps what several formats share: capturing a large model takes most of the time."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._general: tuple[Capture, list[Guard]] | None = None
        self._onnx: tuple[Any, list[Guard]] | None = None

    def write(self, kind: Format, path: Path) -> list[Guard]:
        with quiet():
            if kind.runtime == "torchscript":
                return self._write_torchscript(path)
            if kind.runtime == "pt2":
                return self._write_pt2(path)
            return self._write_onnx(path)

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
        capture, guards = self._capture(is_general=False)
        exported = capture.exported
        # The example may be somebody's data. With none at all, a loaded program checks no sizes.
        exported.example_inputs = tree_map(torch.zeros_like, exported.example_inputs)
        with file_for_torch(path) as file:
            torch.export.save(exported, file)
        return guards

    def _write_onnx(self, path: Path) -> list[Guard]:
        from mlconform_reference.exporter.onnx_attention import scaled_dot_product_attention

        if not self._onnx:
            capture, guards = self._general_capture()
            attention = torch.ops.aten.scaled_dot_product_attention.default
            model: Any = torch.onnx.export(
                capture.exported,
                input_names=[each.name for each in self.program.inputs],
                output_names=[each.name for each in self.program.outputs],
                custom_translation_table={attention: scaled_dot_product_attention},
                dynamo=True,
                verbose=False,
            )
            # Adaptive pooling, for one, becomes a pooling that is right for some sizes alone.
            self._onnx = model, guards + [g for g in capture.torch_guards() if g not in guards]
        model, guards = self._onnx
        model.save(path)
        return guards


@contextlib.contextmanager
def quiet() -> Iterator[None]:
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
