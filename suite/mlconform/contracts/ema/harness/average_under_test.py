"""The average under test, with an oracle that sees the same updates."""

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mlconform.checking import (
    Array,
    Arrays,
    CheckEnded,
    ProtocolError,
    Raised,
    Trajectory,
    Violation,
    assert_close,
    assert_present,
    call,
    device_names,
    received,
    require,
    require_methods,
)
from mlconform.contracts.ema.harness.declarations import Decays
from mlconform.contracts.ema.harness.divergence import Readings
from mlconform.contracts.ema.harness.live_model import LiveModel
from mlconform.contracts.ema.oracles.recurrence import Oracle, is_plainly_within
from mlconform.contracts.ema.protocol import Average, EmaAdapter, Schedule

# EasyCV's ramp, the slowest in common use, is level within this at a decay of 0.9999.
_LONGEST_WARM_UP_WALKED = 30_000
_UPDATES_FOR_A_PLOT = 10


class Subject:
    def __init__(
        self,
        adapter: EmaAdapter[Any],
        model: LiveModel,
        schedule: Schedule,
        is_general_fault: Callable[["Subject", str, Arrays], bool] | None = None,
    ) -> None:
        """`is_general_fault` says if a tensor would be as wrong without the feature under test."""
        self.model = model
        self.decays = Decays(adapter, schedule)
        self.calls = 0
        self.history: list[Arrays | int] = []
        """The live weights at each call and the target of each jump, for `is_general_fault`."""
        self._is_general_fault = is_general_fault
        self._adapter = adapter
        self._readings = Readings()
        self._live: Arrays = model.read()
        self.start = self._live
        self.oracle = Oracle(model.tensors, self.start, adapter.conventions, schedule.decay)
        self.native: Average = call(adapter.average, model.native, schedule)
        if not isinstance(self.native, Average):
            raise ProtocolError(f"average() returned {self.native!r}. Return an Average.")
        require_methods(self.native, adapter.capabilities)

    @property
    def when(self) -> str:
        return f"after update {self.calls}" if self.calls else "before the first update"

    @property
    def wrote_back(self) -> bool:
        every = self._adapter.conventions.write_back_every
        return bool(every and self.calls and self.calls % every == 0)

    def read(self) -> dict[str, Array]:
        """The average. A tied tensor also stands under its first name, whichever it has."""
        try:
            average = received(call(self.native.read), "the result of Average.read()")
        except Raised as error:
            # Refusing is for `average`, `update` and `load`: an unreadable average is just wrong.
            raise Violation(str(error)) from error
        for tensor in self.model.tensors:
            if tensor.tied_to and tensor.name in average:
                average.setdefault(tensor.tied_to, average[tensor.name])
        return average

    def read_declared(self) -> dict[str, Array]:
        """That part of the average which has a declared value at this moment."""
        average = self.read() if self.oracle.expected else {}
        return {name: average[name] for name in self.oracle.expected if name in average}

    def next_values(self) -> dict[str, Array]:
        values = self.model.values_at(self.calls + 1)
        if not self.oracle.blends:
            # Then it is all one whether "its first value" is from construction or a first copy.
            values |= {name: self.start[name] for name in self.oracle.names("kept")}
        return values

    def update(self, values: Arrays | None = None) -> None:
        """Write the live weights, by default the trajectory's next, and make one call."""
        self._live = self.next_values() if values is None else values
        self.model.write(self._live)
        self._call()

    def _call(self) -> None:
        call(self.native.update)
        self.calls += 1
        self._remember(self._live)
        self.oracle.update(self._live, self.decays.at(self.calls))

    def _remember(self, event: Arrays | int) -> None:
        # Otherwise a large model behind a long start delay would pile up gigabytes.
        if self._is_general_fault:
            self.history.append(event)

    def steps(self, blends: int) -> range:
        """Count the calls that hold `blends` real updates, past any skips and warm-up copies."""
        return range(self.decays.calls_for(blends, self.calls))

    def advance(self, blends: int) -> None:
        for _ in self.steps(blends):
            self.update()

    def hold(self, values: Arrays, blends: int) -> None:
        """Update towards weights that stand still."""
        self._hold(values, len(self.steps(blends)))

    def _hold(self, values: Arrays, calls: int) -> None:
        for position in range(calls):
            if position == 0 or self.wrote_back:
                self.update(values)
            else:
                self._call()

    def settle(self, values: Arrays | None = None) -> None:
        """Get past the warm-up, by a jump if there is one. The weights stand still at `values`."""
        self.hold(values or self.next_values(), blends=1)
        remaining = self.decays.plateau() - self.calls
        if remaining <= 0:
            return
        if "jump" in self._adapter.capabilities:
            self.jump(self.calls + remaining)
        else:
            self._hold(self._live, min(remaining, _LONGEST_WARM_UP_WALKED))
            self.anchor()

    def jump(self, calls: int) -> None:
        call(self.native.jump, calls)
        self.calls = calls
        self._remember(calls)

    def anchor(self) -> dict[str, Array]:
        """Let the oracle go on from the average as it is, and return that."""
        average = self.read()
        shapes = {name: self.start[name] for name in self.oracle.names("averaged")}
        assert_present(got=average, expected=shapes, when=self.when)
        self.oracle.anchor({name: average[name] for name in shapes})
        return average

    def take_the_place_of(self, other: "Subject") -> None:
        """After a load of what `other` has saved."""
        self.calls, self.oracle = other.calls, copy.deepcopy(other.oracle)

    def follow(self, blends: int, every: int = 1) -> None:
        """Move the weights, and hold the average against the oracle every so many calls."""
        for _ in self.steps(blends):
            self.update()
            if self.calls % every == 0:
                self.assert_as_declared()
        self.require_lag()

    def require_lag(self) -> None:
        lags = (
            np.abs(self.oracle.expected[name] - self._live[name]) > 2 * self.oracle.tolerance(name)
            for name in self.oracle.names("averaged")
        )
        require(
            any(lag.any() for lag in lags),
            "the expected average differs from the live weights, but with this decay_at() it does "
            "not. Check that decay_at() gives the weight of the old average",
        )

    def assert_as_declared(self) -> None:
        average = self.read() if self.oracle.expected else {}
        self._readings.add(self.calls, average, self.oracle.expected)
        for tensor in self.model.tensors:
            first_name = tensor.tied_to or tensor.name
            if first_name in self.oracle.expected and (
                tensor.name in average or not tensor.tied_to
            ):
                self._assert_tensor(average, tensor.name, first_name)

    def _assert_tensor(self, average: Arrays, name: str, first_name: str) -> None:
        due, tolerance = self.oracle.expected[first_name], self.oracle.tolerance(first_name)
        if name in average and is_plainly_within(average[name], due, tolerance):
            return
        try:
            assert_close(
                got=average,
                expected={name: due},
                tolerance={name: tolerance},
                when=self.when,
                context=lambda _, index: self.oracle.describe_update(first_name, index),
            )
        except Violation as violation:
            wrong = {first_name: average[name]} if name in average else {}
            if self._is_general_fault and self._is_general_fault(self, first_name, wrong):
                return
            if name in average and (mistake := self.oracle.diagnose(first_name, average[name])):
                violation.add_note(mistake)
            violation.trajectory = self._divergence(first_name)
            raise

    def _divergence(self, name: str) -> Trajectory | None:
        """It goes on for a while, since a first wrong update makes no picture."""
        if not self._readings.has(name):
            return None
        index = self._readings.worst_element(name)
        with contextlib.suppress(CheckEnded, ProtocolError):
            for _ in range(_UPDATES_FOR_A_PLOT):
                self.update()
                self._readings.add(self.calls, self.read(), self.oracle.expected)
        return self._readings.trajectory(name, index)

    def devices(self) -> set[str]:
        return device_names(call(self.native.devices))

    def save(self, folder: Path) -> None:
        call(self.native.save, folder)

    def load(self, folder: Path) -> None:
        call(self.native.load, folder)

    def predict(self, inputs: Array) -> dict[str, Array]:
        outputs = call(self.native.predict, inputs.copy())
        return received({"output": outputs}, "the result of Average.predict()")

    def weights_in_a_swap(self) -> dict[str, Array]:
        seen: dict[str, Array] = {}
        self.evaluate(lambda: seen.update(self.model.read()))
        return seen

    def evaluate(self, function: Callable[[], None]) -> None:
        runs: list[None] = []

        def counted() -> None:
            runs.append(None)
            function()

        call(self.native.evaluate, counted)
        if len(runs) != 1:
            raise ProtocolError(f"evaluate() called its function {len(runs)} times, not once.")
