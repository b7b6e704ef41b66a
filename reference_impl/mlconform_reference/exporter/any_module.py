"""Any module from tensors to a nest of tensors."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlconform_reference.exporter import schema
from mlconform_reference.exporter.comparing import difference
from mlconform_reference.exporter.errors import ExportError
from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.manifest import TensorInfo
from mlconform_reference.exporter.predictor import Predictor
from mlconform_reference.exporter.runtimes import Array
from mlconform_reference.exporter.subject import Program, Subject

Axes = Mapping[str, Mapping[int, str]]
Example = tuple[Tensor, ...]


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, outputs: schema.Schema) -> None:
        super().__init__()
        self.model = model
        self._outputs = outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(schema.flatten(self._outputs, self.model(*inputs)))


class AnyModule(Subject):
    def __init__(self, model: nn.Module, examples: Sequence[Any], axes: Axes) -> None:
        self._examples = list(map(_as_example, examples))
        first = self._examples[0]
        self._inputs = _describe_inputs(model, first, axes)
        try:
            self._schema = schema.describe(model(*(each.clone() for each in first)))
            self._module = _Flat(model, self._schema).eval()
            self._trials = [(example, self._eager(example)) for example in self._examples]
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(f"The eager model fails on an example: {error!r}") from error
        # A trace bakes in a size or a branch, which only another input shows.
        names = dict.fromkeys(name for each in axes.values() for name in each.values())
        for other in [self._grown(first, name) for name in names] + [tuple(map(_negated, first))]:
            with contextlib.suppress(Exception):
                self._trials.append((other, self._eager(other)))

    def _eager(self, example: Example) -> list[Array]:
        return [
            each.detach().numpy().copy() for each in self._module(*(e.clone() for e in example))
        ]

    def _grown(self, example: Example, name: str) -> Example:
        def grown(tensor: Tensor, info: TensorInfo) -> Tensor:
            return tensor.repeat([2 if size == name else 1 for size in info.shape])

        return tuple(map(grown, example, self._inputs))

    def program(self, kind: Format) -> Program:
        if kind.is_caffe2:
            raise ExportError("The Caffe2 style is for torchvision's Mask R-CNN alone.")
        outputs = []
        for place, path in enumerate(schema.leaves(self._schema)):
            name, seen = ".".join(map(str, ("output", *path))), [t[1][place] for t in self._trials]
            sizes = map(set, zip(*(array.shape for array in seen), strict=False))
            shape: list[int | str] = [each.pop() if len(each) == 1 else "?" for each in sizes]
            outputs.append(TensorInfo(name, seen[0].dtype.name, shape))
        # torch.export takes a size of 1 for a constant.
        example = self._examples[0]
        pairs = zip(self._inputs, example, strict=True)
        sizes_of = {
            label: got for info, t in pairs for label, got in zip(info.shape, t.shape, strict=True)
        }
        for label, got in sizes_of.items():
            if isinstance(label, str) and got == 1:
                example = self._grown(example, label)
        copies = [each.clone() for each in example]
        return Program(self._module, copies, self._inputs, outputs, self._schema)

    def calibration(self) -> Sequence[Sequence[Array]]:
        return [[each.numpy() for each in example] for example in self._examples]

    def objection(self, predictor: Predictor, kind: Format) -> str | None:
        # Values that no example has are outside the range that int8 was calibrated for.
        for inputs, outputs in self._trials[: len(self._examples) if kind.is_int8 else None]:
            got = predictor.run(*inputs)
            for (name, array), expected in zip(got.items(), outputs, strict=True):
                if problem := difference(array, expected, is_int8=kind.is_int8):
                    shapes = [list(each.shape) for each in inputs]
                    return f"on inputs of the shapes {shapes}, {name} {problem}"
        return None


def _as_example(example: Any) -> Example:
    parts = example if isinstance(example, tuple) else (example,)
    try:
        return tuple(torch.as_tensor(part).detach().cpu() for part in parts)
    except (RuntimeError, TypeError, ValueError):
        raise ExportError(
            f"An example is {example!r:.80}. Give a tensor, or a tuple of them."
        ) from None


def _negated(tensor: Tensor) -> Tensor:
    return -tensor if tensor.is_floating_point() else tensor


def _describe_inputs(model: nn.Module, example: Example, axes: Axes) -> list[TensorInfo]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [*named, *(f"input_{place}" for place in range(len(named), len(example)))]
    inputs = {
        name: TensorInfo(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
        for name, tensor in zip(names, example, strict=False)
    }
    for name, varying in axes.items():
        for axis, label in varying.items():
            if name not in inputs or not -len(inputs[name].shape) <= axis < len(inputs[name].shape):
                shapes = {each.name: each.shape for each in inputs.values()}
                raise ExportError(
                    f"dynamic_axes names axis {axis} of {name!r}. The inputs are {shapes}."
                )
            inputs[name].shape[axis] = str(label)
    return list(inputs.values())
