"""What the HTML report draws beside a failure."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from mlconform.checking import Arrays, Raised, Trajectory, Violation, label


@contextmanager
def plotted(make: Callable[[], Trajectory | None]) -> Iterator[None]:
    """`make` is called only after a failure, so it may run the target again."""
    try:
        yield
    except Violation as error:
        with suppress(Raised):
            error.trajectory = make()
        raise


def values_plot(
    name: str, got: Mapping[int, float], expected: Mapping[int, float], unit: str = "update"
) -> Trajectory | None:
    points = [(at, got[at], expected[at]) for at in sorted(got.keys() & expected.keys())]
    return Trajectory.of(name, points, unit) if points else None


def weights_plot(got: Mapping[int, Arrays], expected: Mapping[int, Arrays]) -> Trajectory | None:
    """Of the element that is furthest off at any step."""
    gaps = [
        (name, np.nan_to_num(np.abs(got[step][name] - due), nan=np.inf))
        for step in got.keys() & expected.keys()
        for name, due in expected[step].items()
        if got[step][name].shape == due.shape
    ]
    if not gaps:
        return None
    name, gap = max(gaps, key=lambda each: float(each[1].max()))
    index = tuple(map(int, np.unravel_index(gap.argmax(), gap.shape)))
    seen, due = (
        {
            step: float(each[name][index])
            for step, each in side.items()
            if each[name].shape == gap.shape
        }
        for side in (got, expected)
    )
    return values_plot(label(name, index, gap), seen, due)
