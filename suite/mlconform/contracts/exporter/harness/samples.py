"""The adapter's models and inputs, and what the eager model makes of them: the oracle."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mlconform.checking import (
    Array,
    Arrays,
    Device,
    ProtocolError,
    Vacuous,
    Violation,
    arrange,
    device_names,
    received,
)
from mlconform.contracts.exporter.oracles.detections import count_rows
from mlconform.contracts.exporter.protocol import ExporterAdapter, Format, Sample

EXAMPLE_OBJECTS = 3
_FIRST_EXAMPLE_SEED = 1000
_SEEDS_TRIED = 60
_MOST_KEPT_BYTES = 128 << 20


def copied(arrays: Arrays) -> dict[str, Array]:
    return {name: array.copy() for name, array in arrays.items()}


def ends_of(form: Format) -> list[dict[str, int]]:
    """Its smallest sizes, and its largest."""
    return [{axis: sizes[end] for axis, sizes in form.dynamic.items()} for end in (0, -1)]


def at(sizes: Mapping[str, int]) -> str:
    return "at " + ", ".join(f"{axis} {size}" for axis, size in sizes.items())


def _differing(one: Array, other: Array) -> list[int]:
    sizes = zip(one.shape, other.shape, strict=False)
    return [axis for axis, (size, other_size) in enumerate(sizes) if size != other_size]


class Samples:
    def __init__(self, adapter: ExporterAdapter[Any], device: Device) -> None:
        self._adapter = adapter
        self._device = device
        self._answers: dict[bytes, Arrays] = {}
        self._kept_bytes = 0
        is_detector = "detection" in adapter.capabilities
        self.per_detection: Collection[str] = (
            adapter.conventions.per_detection if is_detector else ()
        )

    def model(self, seed: int = 0) -> Any:
        return self._placed(arrange(self._adapter.make_model, seed, self._device))

    def odd_model(self, make: Callable[[Device], Any]) -> Any:
        return self._placed(arrange(make, self._device))

    def _placed(self, model: Any) -> Any:
        places = device_names(arrange(self._adapter.model_devices, model), "model_devices()")
        if places - {self._device}:
            raise ProtocolError(
                f"model_devices() gave {sorted(places)} for a model on the {self._device}. "
                "Build it there, and have model_devices() say where it is."
            )
        return model

    def inputs(
        self, seed: int, sizes: Mapping[str, int] | None = None, objects: int = EXAMPLE_OBJECTS
    ) -> Arrays:
        sample = Sample(seed, {**self._adapter.example_sizes, **(sizes or {})}, objects)
        return received(arrange(self._adapter.make_inputs, sample), "What make_inputs() returned")

    @functools.cached_property
    def oracle_model(self) -> Any:
        """This model is never exported, so no exporter can have changed it."""
        return self.model()

    @functools.cached_property
    def _model_for_odd_inputs(self) -> Any:
        """They could leave something in a model's caches, so the oracle never sees them."""
        self._run_eager(model := self.model(), self.example)
        return model

    def eager(self, inputs: Arrays, model: Any = None, *, is_odd: bool = False) -> Arrays:
        """The oracle's answers are kept, since each format is compared on the same inputs."""
        if model is not None:
            return self._run_eager(model, inputs)
        key = hashlib.sha256(pickle.dumps((copied(inputs), is_odd))).digest()
        if key not in self._answers:
            if self._kept_bytes > _MOST_KEPT_BYTES:
                self._answers, self._kept_bytes = {}, 0
            model = self._model_for_odd_inputs if is_odd else self.oracle_model
            answer = self._answers[key] = copied(self._run_eager(model, inputs))
            self._kept_bytes += sum(array.nbytes for array in answer.values())
        return copied(self._answers[key])

    def _run_eager(self, model: Any, inputs: Arrays) -> Arrays:
        answer = arrange(self._adapter.run_eager, model, copied(inputs))
        outputs = received(answer, "What run_eager() returned")
        if not outputs:
            raise ProtocolError("run_eager() returned no outputs.")
        try:
            if self.per_detection:
                count_rows(outputs, self.per_detection)
        except Violation as error:
            raise ProtocolError(f"From run_eager(), {error}.") from None
        return outputs

    @functools.cached_property
    def example(self) -> Arrays:
        return self.several(_FIRST_EXAMPLE_SEED)

    @functools.cached_property
    def probe(self) -> Arrays:
        """Inputs other than the example, at its sizes."""
        return self.several(0)

    @functools.cached_property
    def axes(self) -> dict[str, dict[str, list[int]]]:
        """For each of the adapter's sizes that it can vary, the axes of each input that follow."""
        axes = {}
        for name, size in self._adapter.example_sizes.items():
            with contextlib.suppress(ProtocolError):
                other = self.inputs(0, {name: 2 * size})
                axes[name] = {key: _differing(a, other[key]) for key, a in self.probe.items()}
        return axes

    def several(self, first_seed: int, sizes: Mapping[str, int] | None = None) -> Arrays:
        """Inputs in which a detector finds several objects."""
        if not self.per_detection:
            return self.inputs(first_seed, sizes)
        return self.find(
            lambda found: len(found["scores"]) > 1,
            "several objects",
            first_seed=first_seed,
            sizes=sizes,
        )

    def blank(self, model: Any = None) -> Arrays:
        return self.find(lambda found: not len(found["scores"]), "nothing", objects=0, model=model)

    def find(
        self,
        accept: Callable[[Arrays], bool],
        what: str,
        *,
        objects: int = EXAMPLE_OBJECTS,
        first_seed: int = 0,
        sizes: Mapping[str, int] | None = None,
        model: Any = None,
    ) -> Arrays:
        """The first inputs whose eager outputs are accepted."""
        for seed in range(first_seed, first_seed + _SEEDS_TRIED):
            if accept(self.eager(inputs := self.inputs(seed, sizes, objects), model)):
                return inputs
        raise Vacuous(
            f"The check needs an input in which the eager model finds {what}, and none of "
            f"{_SEEDS_TRIED} samples with {objects} objects was one. Use a trained model."
        )
