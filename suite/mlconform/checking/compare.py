"""Comparisons of named arrays. Every failure reads: where, the value seen, the value due."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlconform.checking.exceptions import Violation
from mlconform.core.errors import ProtocolError

Array = NDArray[Any]
Arrays = Mapping[str, Array]
Index = tuple[int, ...]
Tolerance = float | Arrays


def received(value: object, source: str) -> dict[str, Array]:
    """Copy what an adapter returned, so that a later change to its memory cannot hide."""
    if not isinstance(value, Mapping):
        raise ProtocolError(
            f"{source} is a {type(value).__name__}. Return a dict of NumPy arrays by name."
        )
    for name, array in value.items():
        if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "biufc":
            kind = f"{array.dtype} array" if isinstance(array, np.ndarray) else type(array).__name__
            raise ProtocolError(
                f"{name!r} in {source} is a {kind}. Return a NumPy array of one of NumPy's own "
                "number types (float32 for bfloat16)."
            )
    return {name: np.array(array) for name, array in value.items()}


def widened(array: Array) -> Array:
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def _gaps(got: Array, expected: Array, allowed: Array | float) -> Array:
    """The distance per element where it is too large, else 0. A NaN is infinitely far."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(widened(got) - widened(expected))
        wrong = (got != expected) & ~(np.isfinite(gap) & (gap <= allowed))
        return np.where(wrong, np.nan_to_num(gap, nan=np.inf), 0.0)


def holds(assertion: Callable[[], None]) -> bool:
    try:
        assertion()
    except Violation:
        return False
    return True


def is_close(*, got: Arrays, expected: Arrays, tolerance: Tolerance) -> bool:
    return holds(lambda: assert_close(got=got, expected=expected, tolerance=tolerance, when=""))


def assert_close(
    *,
    got: Arrays,
    expected: Arrays,
    tolerance: Tolerance,
    when: str,
    context: Callable[[str, Index], str] = lambda name, index: "",
) -> None:
    """Hold each of `expected` against its namesake, and report the worst element."""
    for name, seen, due in _pairs(got, expected, when):
        allowed = tolerance[name] if isinstance(tolerance, Mapping) else tolerance
        gaps = _gaps(seen, due, allowed)
        if gaps.any():
            index = _worst(gaps)
            margin = float(np.broadcast_to(allowed, due.shape)[index])
            raise Violation(
                f"{label(name, index, due)} {when}{context(name, index)}: "
                f"got {seen[index]:.8g}, expected {due[index]:.8g}"
                f"{f' +/- {margin:.1g}' if margin else ''}{_count(gaps)}"
            )


def assert_identical(*, got: Arrays, expected: Arrays, when: str) -> None:
    """Allow no rounding at all. A zero keeps its sign."""
    for name, seen, due in _pairs(got, expected, when):
        gaps = _gaps(seen, due, 0.0)
        if {seen.dtype.kind, due.dtype.kind} <= {"i", "u"} and not gaps.any():
            gaps = np.asarray(seen != due)  # float64 cannot tell large integers apart.
        if due.dtype.kind == "f":
            gaps = np.where(np.isnan(seen) & np.isnan(due), 0.0, gaps)
            if not gaps.any():
                gaps = (due == 0) & (np.signbit(seen) != np.signbit(due))
        if gaps.any():
            index = _worst(gaps)
            raise Violation(
                f"{label(name, index, due)} {when}: "
                f"got {seen[index]!s}, expected exactly {due[index]!s}{_count(gaps)}"
            )


def assert_present(*, got: Arrays, expected: Arrays, when: str) -> None:
    """Compare only names and shapes."""
    list(_pairs(got, expected, when))


def label(name: str, index: Index, array: Array) -> str:
    return name if array.size == 1 else f"{name}[{', '.join(map(str, index))}]"


def _pairs(got: Arrays, expected: Arrays, when: str) -> Iterator[tuple[str, Array, Array]]:
    for name, due in expected.items():
        if name not in got:
            names = ", ".join(map(str, list(got)[:5])) + (", ..." if len(got) > 5 else "")
            raise Violation(f"{name} {when}: missing; got {names or 'nothing'}")
        if got[name].shape != due.shape:
            raise Violation(f"{name} {when}: got shape {got[name].shape}, expected {due.shape}")
        yield name, got[name], due


def _worst(gaps: Array) -> Index:
    return tuple(int(axis) for axis in np.unravel_index(np.argmax(gaps), gaps.shape))


def _count(gaps: Array) -> str:
    return "" if gaps.size == 1 else f" ({np.count_nonzero(gaps)} of {gaps.size} elements differ)"
