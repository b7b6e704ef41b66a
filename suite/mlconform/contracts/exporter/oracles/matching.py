"""When two sets of outputs are the same, for one format."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from mlconform.checking import (
    Array,
    Arrays,
    Violation,
    assert_close,
    assert_present,
    holds,
    widened,
)
from mlconform.contracts.exporter.oracles.detections import count_rows, nearest_rows, take_rows
from mlconform.contracts.exporter.oracles.edge_inputs import SENTINEL
from mlconform.contracts.exporter.protocol import Format, Predictor

# A share of the tolerance. By default it is well above the rounding error of float32.
_NUDGE = 0.3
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
        """The allowed error of each element."""
        if expected.dtype.kind not in "fc":
            return np.zeros(expected.shape)
        sizes = np.nan_to_num(np.abs(widened(expected)), posinf=0)
        # A masked logit of -1e4 or -1e9 says nothing of how large the others' errors may be.
        scale = sizes[sizes < SENTINEL].max(initial=1)
        return np.asarray(self.form.tolerance * np.maximum(sizes, scale))

    def are_near(self, got: Array, expected: Array) -> Array:
        tolerance = self.tolerance(expected)
        return np.isclose(widened(got), widened(expected), rtol=0, atol=tolerance, equal_nan=True)

    def assert_same(self, *, got: Arrays, expected: Arrays, when: str) -> None:
        if self.per_detection:
            got, expected = self.unpadded(got), self.unpadded(expected)
            if (found := len(got["scores"])) != (due := len(expected["scores"])):
                raise Violation(f"detections {when}: got {found}, expected {due}")
            got = take_rows(got, nearest_rows(got, expected), self.per_detection)
        assert_present(got=got, expected=expected, when=when)
        for name, array in expected.items():
            wrong = ~self.are_near(got[name], array)
            is_discrete = array.dtype.kind not in "fc"
            if wrong.sum() > is_discrete * math.ceil(self.form.flipped * wrong.size):
                assert_close(
                    got={name: np.where(wrong, got[name], 0)},
                    expected={name: np.where(wrong, array, 0)},
                    tolerance={name: self.tolerance(array)},
                    when=when,
                )

    def assert_well_formed(self, *, got: Arrays, expected: Arrays, when: str) -> None:
        """Check only names, shapes and NaN, which even a quantised format must get right."""
        got = self.unpadded(got)
        for name, due in expected.items():
            first = int(name in self.per_detection)
            if name not in got or got[name].shape[first:] != due.shape[first:]:
                seen = f"shape {got[name].shape}" if name in got else "nothing"
                raise Violation(f"{name} {when}: got {seen}, where the eager model has {due.shape}")
            if np.isnan(got[name]).any() > np.isnan(due).any():
                raise Violation(f"{name} {when}: got NaN, where the eager model has none")

    def is_same(self, got: Arrays, expected: Arrays) -> bool:
        return holds(lambda: self.assert_same(got=got, expected=expected, when=""))

    def assert_follows(self, *, got: Arrays, oracle: Predictor, inputs: Arrays, when: str) -> None:
        """Rounding may tip a threshold or a near tie, so the answer to a nudged input will do."""
        expected = oracle(inputs)
        others = (
            self.is_same(got, oracle(nudged))
            for nudged in _nudged(inputs, _NUDGE * self.form.tolerance)
        )
        if not self.is_same(got, expected) and not any(others):
            self.assert_same(got=got, expected=expected, when=when)


def _nudged(inputs: Arrays, share: float) -> Iterator[Arrays]:
    random = np.random.default_rng(0)

    def nudge(array: Array) -> Array:
        if array.dtype.kind != "f" or not array.size:
            return array
        noise = random.uniform(-share, share, array.shape) * np.abs(array).max()
        return np.asarray((array + noise).clip(array.min(), array.max()), array.dtype)

    for _ in range(_NUDGES):
        yield {name: nudge(array) for name, array in inputs.items()}
