"""The user's code of one operator, as a thread or a process applies it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlconform_reference.pipeline.randomness import Key, per_thread
from mlconform_reference.pipeline.rows import Values, as_columns

Task = tuple[Key, Any]

Answer = tuple[list[Values], BaseException | None]
"""The results of the first tasks, and the exception of the next one if it raised."""


class Transform(ABC):
    @abstractmethod
    def apply(self, given: Any, /) -> Values: ...

    def answer(self, tasks: Iterable[Task]) -> Answer:
        current, results = per_thread.row, []
        try:
            for current.key, given in tasks:
                results.append(self.apply(given))
        except BaseException as error:
            return results, error
        return results, None


@dataclass(frozen=True)
class Chain(Transform):
    operations: tuple[Callable[..., Any], ...]
    outputs: tuple[str, ...]

    def apply(self, values: Values) -> Values:
        results: Sequence[object] = values
        for operation in self.operations:
            result = operation(*results)
            results = result if isinstance(result, tuple) else (result,)
        return as_columns(results, self.outputs)
