"""What the converters need to know of a model, whatever it computes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.manifest import TensorInfo
from mlconform_reference.exporter.predictor import Predictor
from mlconform_reference.exporter.runtimes import Array
from mlconform_reference.exporter.schema import Schema
from mlconform_reference.exporter.size_rules import Guard, SizeRules


@dataclass(frozen=True)
class Program:
    module: nn.Module
    """It takes flat tensors, and returns a flat tuple of them."""
    example: Sequence[Tensor]
    inputs: list[TensorInfo]
    inputs_schema: Schema
    outputs: list[TensorInfo]
    outputs_schema: Schema
    takes_a_list: bool = False

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (list(self.example),) if self.takes_a_list else tuple(self.example)

    @property
    def shapes(self) -> dict[str, list[int]]:
        pairs = zip(self.inputs, self.example, strict=True)
        return {info.name: list(tensor.shape) for info, tensor in pairs}


class Subject(ABC):
    """It holds a copy of the model, on the CPU and in eval mode."""

    @abstractmethod
    def program(self, *, is_caffe2: bool) -> Program: ...

    def conventions(self, kind: Format) -> dict[str, Any]:
        return {}

    @abstractmethod
    def calibration(self, rules: SizeRules) -> Sequence[Sequence[Array]]:
        """The examples, as the artifact's inputs."""

    @abstractmethod
    def size_rules(self, predictor: Predictor, guards: list[Guard], program: Program) -> SizeRules:
        """The predictor has no rules yet, and so takes any size."""

    @abstractmethod
    def objection(self, predictor: Predictor, kind: Format) -> str | None:
        """How the artifact differs from the eager model, if it does."""
