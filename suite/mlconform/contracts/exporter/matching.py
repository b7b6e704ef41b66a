"""When two sets of outputs are the same, for one format."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from mlconform.checking.compare import Array, Arrays, assert_close, holds
from mlconform.checking.signals import Violation
from mlconform.contracts.exporter.detections import count_rows, nearest_rows, take_rows
from mlconform.contracts.exporter.protocol import Format, Predictor

# Well above what another order of additions changes in float32, and no visible change of an input.
_NUDGE = 3e-5
_NUDGES = 8


@dataclass(frozen=True)
class Matcher:
    form: Format
    per_detection: Collection[str]
    """Empty, unless the model is a detector."""

    def unpadded(self, outputs: Arrays) -> Arrays:
        if not self.per_detection:
            return outputs
        count_rows(outputs, self.per_detection)
        if self.form.padded_to is None:
            return outputs
        return take_rows(outputs, outputs["scores"] > 0, self.per_detection)

    def tolerance(self, expected: Array) -> Array:
        if expected.dtype.kind not in "fc":
            return np.zeros(())
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        return np.asarray(self.form.tolerance * largest)

    def assert_same(self, *, got: Arrays, expected: Arrays, when: str) -> None:
        if self.per_detection:
            got, expected = self.unpadded(got), self.unpadded(expected)
            if (found := len(got["scores"])) != (due := len(expected["scores"])):
                raise Violation(f"detections {when}: got {found}, expected {due}")
            got = take_rows(got, nearest_rows(got, expected), self.per_detection)
        tolerances = {name: self.tolerance(array) for name, array in expected.items()}
        assert_close(got=got, expected=expected, tolerance=tolerances, when=when)

    def is_same(self, got: Arrays, expected: Arrays) -> bool:
        return holds(lambda: self.assert_same(got=got, expected=expected, when=""))

    def assert_follows(self, *, got: Arrays, oracle: Predictor, inputs: Arrays, when: str) -> None:
        """Rounding may tip a threshold or a near tie, so the answer to a nudged input will do."""
        expected = oracle(inputs)
        others = (self.is_same(got, oracle(nudged)) for nudged in _nudged(inputs))
        if not self.is_same(got, expected) and not any(others):
            self.assert_same(got=got, expected=expected, when=when)


def _nudged(inputs: Arrays) -> Iterator[Arrays]:
    random = np.random.default_rng(0)

    def nudge(array: Array) -> Array:
        if array.dtype.kind != "f" or not array.size:
            return array
        noise = random.uniform(-_NUDGE, _NUDGE, array.shape) * np.abs(array).max()
        return np.asarray((array + noise).clip(array.min(), array.max()), array.dtype)

    for _ in range(_NUDGES):
        yield {name: nudge(array) for name, array in inputs.items()}
