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

# Odd, and beyond the 16, 32 or 64 at which a model may begin to cut or split.
_LONG = 67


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
        if any(each.dtype == torch.bfloat16 for each in first):
            raise ExportError(
                "A predictor takes NumPy arrays, which have no bfloat16. Use float16."
            )
        try:
            self._schema = schema.describe(model(*(each.clone() for each in first)))
            self._module = _Flat(model, self._schema).eval()
            self._trials = [(example, self._eager(example)) for example in self._examples]
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(f"The eager model fails on an example: {error!r}") from error
        # A trace bakes in a size or a branch, which only another input shows.
        others = [tuple(map(_with_other_values, first))]
        for name, size in self._sizes(first).items():
            sizes = {max(size - 1, 2), 2 * size + 1, *[_LONG] * (size < _LONG)}
            others += (self._resized(first, name, other) for other in sorted(sizes))
        for other in others:
            with contextlib.suppress(Exception):
                self._trials.append((other, self._eager(other)))

    def _eager(self, example: Example) -> list[Array]:
        return [
            each.detach().numpy().copy() for each in self._module(*(e.clone() for e in example))
        ]

    def _sizes(self, example: Example) -> dict[str, int]:
        pairs = zip(self._inputs, example, strict=True)
        sizes = (
            each for info, tensor in pairs for each in zip(info.shape, tensor.shape, strict=True)
        )
        return {label: size for label, size in sizes if isinstance(label, str)}

    def _resized(self, example: Example, name: str, size: int) -> Example:
        """Its first slice stays first, as a mask needs. The others come unevenly often."""
        picks = torch.arange(size) ** 2 // size % max(self._sizes(example)[name], 1)

        def resized(tensor: Tensor, info: TensorInfo) -> Tensor:
            for axis, label in enumerate(info.shape):
                if label == name and tensor.numel():
                    tensor = tensor.index_select(axis, picks)
            return tensor

        return tuple(map(resized, example, self._inputs))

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
        for label, size in self._sizes(example).items():
            if size == 1:
                example = self._resized(example, label, 2)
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


def _with_other_values(tensor: Tensor) -> Tensor:
    """Half a token's number is a token's too. A mask of 0 and 1 stays."""
    if tensor.is_floating_point() or tensor.is_complex():
        return -tensor
    return tensor // 2 if (tensor > 1).any() else tensor


def _describe_inputs(model: nn.Module, example: Example, axes: Axes) -> list[TensorInfo]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [*named, *(f"input_{place}" for place in range(len(named), len(example)))]
    inputs = {
        name: TensorInfo(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
        for name, tensor in zip(names, example, strict=False)
    }
    for name, varying in axes.items():
        if not isinstance(varying, Mapping) or not all(isinstance(axis, int) for axis in varying):
            raise ExportError(f"dynamic_axes has {varying!r} for {name!r}. Write {{0: 'batch'}}.")
        for axis, label in varying.items():
            if name not in inputs or not -len(inputs[name].shape) <= axis < len(inputs[name].shape):
                shapes = {each.name: each.shape for each in inputs.values()}
                raise ExportError(
                    f"dynamic_axes names axis {axis} of {name!r}. The inputs are {shapes}."
                )
            inputs[name].shape[axis] = str(label)
    return list(inputs.values())
