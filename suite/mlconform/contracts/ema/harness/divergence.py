"""One element of the average over the updates, beside what it should have been."""

from collections import deque

import numpy as np

from mlconform.checking import Arrays, Trajectory, label, widened

_MOST_POINTS = 40
_LARGEST_KEPT = 256


class Readings:
    """The latest readings of the small tensors."""

    def __init__(self) -> None:
        self._points: deque[tuple[int, Arrays, Arrays]] = deque(maxlen=_MOST_POINTS)

    def add(self, calls: int, got: Arrays, expected: Arrays) -> None:
        names = [
            name
            for name, due in expected.items()
            if 0 < due.size <= _LARGEST_KEPT and name in got and got[name].shape == due.shape
        ]
        kept = ({name: np.array(side[name]) for name in names} for side in (got, expected))
        self._points.append((calls, next(kept), next(kept)))

    def has(self, name: str) -> bool:
        return bool(self._points) and name in self._points[-1][1]

    def worst_element(self, name: str) -> tuple[int, ...]:
        _, got, expected = self._points[-1]
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(widened(got[name]) - widened(expected[name])), nan=np.inf)
        gaps = np.where(got[name] == expected[name], 0, gaps)
        return tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))

    def trajectory(self, name: str, index: tuple[int, ...]) -> Trajectory:
        kept = [point for point in self._points if name in point[1]]
        points = ((calls, got[name][index].real, due[name][index].real) for calls, got, due in kept)
        return Trajectory.of(label(name, index, kept[0][1][name]), points)
