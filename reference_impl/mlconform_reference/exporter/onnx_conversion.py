"""From a capture to ONNX. The slow translation is reused where only the weights have changed."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from mlconform_reference.exporter.capturing import Capture
from mlconform_reference.exporter.exportable_model import Program
from mlconform_reference.exporter.onnx_attention import scaled_dot_product_attention
from mlconform_reference.exporter.size_rules import Guard
from mlconform_reference.exporter.torch_speed import listing_operators_once

_MOST_KEPT = 4
_translations: dict[str, tuple[Any, list[Guard]]] = {}
"""Graphs without their weights, each with the guards under which it holds."""


def convert(capture: Capture, program: Program) -> tuple[Any, list[Guard]]:
    """The guards include those that a translation adds, as it does for adaptive pooling."""
    exported, key = capture.exported, _fingerprint(capture, program)
    known = _translations.pop(key, None)
    graph, guards = known or _translate(capture, program)
    _translations[key] = graph, guards
    for oldest in list(_translations)[:-_MOST_KEPT]:
        _translations.pop(oldest, None)
    model: Any = torch.onnx.ONNXProgram(graph.clone(), None)
    model.apply_weights(_tensors(exported))
    model.optimize()  # Only now, since it folds the weights into each other.
    return model, guards


def _translate(capture: Capture, program: Program) -> tuple[Any, list[Guard]]:
    attention = torch.ops.aten.scaled_dot_product_attention.default
    with listing_operators_once():
        translated: Any = torch.onnx.export(
            capture.exported,
            input_names=[each.name for each in program.inputs],
            output_names=[each.name for each in program.outputs],
            custom_translation_table={attention: scaled_dot_product_attention},
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    initializers = translated.model.graph.initializers
    for name in _tensors(capture.exported).keys() & initializers.keys():
        initializers[name].const_value = None
    return translated.model, capture.torch_guards()


def _tensors(exported: ExportedProgram) -> dict[str, Tensor]:
    return {
        name: torch.view_as_real(each) if each.is_complex() else each
        for name, each in {**exported.state_dict, **exported.constants}.items()
        if isinstance(each, Tensor)
    }


def _fingerprint(capture: Capture, program: Program) -> str:
    """All that a translation reads. It sees the values of constants, and not those of weights."""
    exported = capture.exported
    code = exported.graph_module.print_readable(print_output=False, include_stride=True)
    sizes = program.shapes, exported.range_constraints, capture.torch_guards()
    signature = exported.graph_signature, program.inputs, program.outputs
    digest = hashlib.sha256(repr((code, sizes, signature)).encode())
    for name, tensor in _tensors(exported).items():
        if name in exported.constants:
            packed = tensor.flatten().clone(memory_format=torch.contiguous_format)
            digest.update(packed.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
