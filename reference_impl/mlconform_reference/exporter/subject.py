"""What the converters need to know of a model, whatever it computes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from mlconform_reference.exporter.formats import Format
from mlconform_reference.exporter.manifest import TensorInfo
from mlconform_reference.exporter.predictor import Predictor
from mlconform_reference.exporter.runtimes import Array
from mlconform_reference.exporter.schema import Schema


@dataclass(frozen=True)
class Program:
    module: nn.Module
    """It returns a flat tuple of tensors."""
    example: Sequence[Tensor]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    outputs_schema: Schema
    conventions: dict[str, Any] = field(default_factory=dict)


class Subject(ABC):
    """It holds a copy of the model, on the CPU and in eval mode."""

    @abstractmethod
    def program(self, kind: Format) -> Program: ...

    @abstractmethod
    def calibration(self) -> Sequence[Sequence[Array]]:
        """The examples, as the artifact's inputs."""

    @abstractmethod
    def objection(self, predictor: Predictor, kind: Format) -> str | None:
        """How the artifact differs from the eager model, if it does."""
