"""The recurrence in float64, with a bound on what rounding can add to each element."""

import functools
from collections.abc import Sequence

import numpy as np

from mlconform.checking import Array, Arrays, Index, is_close, widened
from mlconform.contracts.ema.harness.model_tensors import is_float
from mlconform.contracts.ema.protocol import Conventions, Policy, Tensor

FLOAT32_EPSILON = 2.0**-23
_HALF_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_SMALLEST_STEPS = {"float16": 2.0**-24}

# In units of epsilon times the larger operand. `lerp` can reach 2.5 and multiply-then-add 2,
# counting the rounding of the decay itself; stochastic rounding adds at most 0.5.
_ROUNDINGS_PER_UPDATE = 4


def rounding_error(dtype: str, *operands: Array) -> Array:
    """The most that one update may be off. A float32 average of float64 weights is sound."""
    magnitude = functools.reduce(np.maximum, (np.abs(widened(operand)) for operand in operands))
    relative = _HALF_EPSILONS.get(dtype, FLOAT32_EPSILON)
    # Hardware may flush float32's subnormal numbers to zero.
    absolute = _SMALLEST_STEPS.get(dtype, 2.0**-126)
    return np.asarray(_ROUNDINGS_PER_UPDATE * (relative * magnitude + absolute))


def is_plainly_within(got: Array, expected: Array, tolerance: Array) -> bool:
    """A quick yes for the usual case. After a no, `assert_close` decides and explains."""
    if got.shape != expected.shape:
        return False
    with np.errstate(invalid="ignore"):
        return bool((np.abs(widened(got) - expected) < tolerance).all())


def policy_for(tensor: Tensor, conventions: Conventions) -> Policy:
    if tensor.role == "parameter":
        return "averaged"
    if tensor.role == "frozen":
        return conventions.frozen
    if is_float(tensor):
        return conventions.float_buffers
    # No blend of integers is right, so there is no value to expect. EMA-10 judges it.
    return "untracked" if conventions.other_buffers == "averaged" else conventions.other_buffers


class Oracle:
    """`expected` holds the tensors whose value the declarations fix at this moment."""

    def __init__(
        self, tensors: Sequence[Tensor], start: Arrays, conventions: Conventions, nominal: float
    ) -> None:
        self._tensors = {tensor.name: tensor for tensor in tensors if not tensor.tied_to}
        self.policies = {name: policy_for(t, conventions) for name, t in self._tensors.items()}
        self.blends = 0
        self.expected: dict[str, Array] = {}
        self._drift: dict[str, Array] = {}
        self._start = start
        # Reading a debiased average divides by a float32 difference as small as 1 - nominal.
        self._reading_gain = 1 / (1 - nominal) if conventions.debiased and 0 < nominal < 1 else 0
        self._last: tuple[Arrays, Arrays, float] | None = None
        if conventions.start == "weights":
            self.anchor({name: start[name] for name in self.names("averaged", "copied", "kept")})
        elif conventions.start == "zeros":
            self.anchor({name: np.zeros_like(start[name]) for name in self.names("averaged")})

    def names(self, *policies: Policy) -> list[str]:
        return [name for name, policy in self.policies.items() if policy in policies]

    def anchor(self, values: Arrays) -> None:
        """Go on from `values`, forgetting the rounding that led to them."""
        for name, array in values.items():
            tensor = self._tensors[name]
            self.expected[name] = widened(array)
            error = rounding_error(tensor.dtype, array) if is_float(tensor) else np.zeros(())
            self._drift[name] = error

    def tolerance(self, name: str) -> Array:
        if not self._reading_gain or self.policies[name] != "averaged":
            return self._drift[name]
        reading_error = self._reading_gain * rounding_error("float32", self.expected[name])
        return np.asarray(self._drift[name] + reading_error)

    def update(self, live: Arrays, decay: float | None) -> None:
        if decay is None:
            # Copying buffers on a skipped call is as sound as not copying them.
            for name in self.names("copied"):
                self.expected.pop(name, None)
            self._last = None
            return
        self._last = dict(self.expected), live, decay
        self.blends += decay > 0
        self.anchor({name: live[name] for name in self.names("copied")})
        self.anchor({name: self._start[name] for name in self.names("kept")})
        for name in self.names("averaged"):
            before = self.expected.get(name, self._start[name])
            with np.errstate(invalid="ignore"):
                self.expected[name] = _blend(before, live[name], decay)
                fresh = rounding_error(self._tensors[name].dtype, before, live[name])
                self._drift[name] = np.asarray(decay * self._drift.get(name, 0.0) + fresh)

    def describe_update(self, name: str, index: Index) -> str:
        """The last update's inputs at one element."""
        if self.policies[name] != "averaged":
            return f" (declared {self.policies[name]})"
        if self._last is None or name not in self._last[0]:
            return ""
        before, live, decay = self._last
        return f" (decay {decay:.6g}, {before[name][index]:.6g} -> {live[name][index]:.6g})"

    def diagnose(self, name: str, got: Array) -> str | None:
        """Name the familiar mistake, if just one fits, by which the last update gave `got`."""
        if self._last is None or name not in self._last[0]:
            return None
        before, live, decay = self._last[0][name], self._last[1][name], self._last[2]
        mistakes = {
            "The average did not move.": before,
            "This is the live value, copied.": live,
            "This is what updating twice gives.": _blend(before, live, decay**2),
            "This is what swapping decay and 1 - decay gives.": _blend(before, live, 1 - decay),
        }
        tolerance = {name: self.tolerance(name)}
        fitting = [
            mistake
            for mistake, result in mistakes.items()
            if is_close(got={name: got}, expected={name: result}, tolerance=tolerance)
        ]
        return fitting[0] if len(fitting) == 1 else None


def _blend(average: Array, live: Array, decay: float) -> Array:
    if decay == 0:
        return widened(live)
    return np.asarray(decay * widened(average) + (1 - decay) * widened(live))
