"""A restored average, beside one that was never interrupted."""

from mlconform.checking import Array, Arrays, Violation, assert_close
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.divergence import Readings
from mlconform.contracts.ema.harness.model_tensors import HALF
from mlconform.contracts.ema.oracles.recurrence import is_plainly_within, rounding_error


class Twins:
    """Both do the same arithmetic, so with `precise` even half precision agrees like float32."""

    def __init__(self, restored: Subject, unbroken: Subject, *, precise: bool = True) -> None:
        self._restored = restored
        self._unbroken = unbroken
        self._precise = precise
        self._saved_at = unbroken.calls
        self._readings = Readings()

    def follow(self, blends: int) -> None:
        """It compares at the end, so that the plot shows all of the updates."""
        compared = []
        for _ in self._unbroken.steps(blends):
            values = self._unbroken.next_values()
            self._unbroken.update(values)
            self._restored.update(values)
            compared.append((self._unbroken.calls, *self._read(), values))
            self._readings.add(*compared[-1][:3])
        for calls, got, expected, values in compared:
            self._assert_alike(got, expected, values, calls, f"after update {calls}")
        self._unbroken.require_lag()

    def assert_averages_alike(self) -> None:
        live = self._unbroken.model.read()
        self._assert_alike(*self._read(), live, self._unbroken.calls, "of the average")

    def assert_swaps_alike(self) -> None:
        live = self._unbroken.next_values()
        self._unbroken.model.write(live)
        self._restored.model.write(live)
        expected, got = self._unbroken.weights_in_a_swap(), self._restored.weights_in_a_swap()
        self._assert_alike(got, expected, live, self._unbroken.calls, "during a swap")

    def _read(self) -> tuple[Arrays, Arrays]:
        declared = self._unbroken.oracle.expected
        if not declared:
            return {}, {}
        average = self._unbroken.read()
        names = (t.name for t in self._unbroken.model.tensors if (t.tied_to or t.name) in declared)
        return self._restored.read(), {name: average[name] for name in names if name in average}

    def _assert_alike(
        self, got: Arrays, expected: Arrays, live: Arrays, calls: int, when: str
    ) -> None:
        tensors = {tensor.name: tensor for tensor in self._unbroken.model.tensors}

        def tolerance(name: str) -> Array:
            operands = expected[name], live[tensors[name].tied_to or name]
            if not self._precise and tensors[name].dtype in HALF:
                # Stochastic rounding lets the two drift apart, by a share of their largest values.
                return rounding_error(tensors[name].dtype, *(abs(each).max() for each in operands))
            return max(calls - self._saved_at, 1) * rounding_error("float32", *operands)

        when += f", restored after update {self._saved_at}, compared with an uninterrupted run"
        for name, due in expected.items():
            allowed = tolerance(name)
            if name in got and is_plainly_within(got[name], due, allowed):
                continue
            try:
                assert_close(got=got, expected={name: due}, tolerance={name: allowed}, when=when)
            except Violation as violation:
                if self._readings.has(name):
                    index = self._readings.worst_element(name)
                    violation.trajectory = self._readings.trajectory(name, index)
                raise
