"""The name of one case of a check, and what came of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from mlconform.core.adapter import Device


class Outcome(StrEnum):
    """Worst first."""

    ERROR = "error"
    CRASHED = "crashed"
    HUNG = "hung"
    FAILED = "failed"
    NOT_RUN = "not_run"
    PASSED = "passed"
    UNSUPPORTED = "unsupported"

    @property
    def broke(self) -> bool:
        """Whether the code under test broke the requirement."""
        return self in (Outcome.CRASHED, Outcome.HUNG, Outcome.FAILED)

    @property
    def skipped(self) -> bool:
        return self in (Outcome.NOT_RUN, Outcome.UNSUPPORTED)


class CaseKey(NamedTuple):
    requirement: str
    case: str
    device: Device

    def __str__(self) -> str:
        return "-".join(self)


class FailureKind(StrEnum):
    """What a known failure is to the framework's makers."""

    BUG = "bug"
    DOCUMENTED = "documented"
    MISSING_FEATURE = "missing-feature"


class Excuse(NamedTuple):
    """Why a case is expected to break."""

    reason: str
    kind: FailureKind | None = None

    def __str__(self) -> str:
        return f"[{self.kind}] {self.reason}" if self.kind else self.reason


PART_OF = "/"
"""Between a case and one part of the target on which it ran, as in "sweep/onnx"."""
NO_FEATURES = "plain"
"""The scenario without any. The name of another is its features, joined by "+"."""
MOST_FAILED_SCENARIOS = 8
"""The search stops there. Each costs a run per feature to shrink, and a reader mends the first."""


@dataclass(frozen=True)
class Trajectory:
    """One value over the steps of a run. None stands for what is not finite."""

    name: str
    steps: tuple[int, ...]
    got: tuple[float | None, ...]
    expected: tuple[float | None, ...]
    unit: str = "update"
    """What the steps count."""

    @classmethod
    def of(
        cls, name: str, points: Iterable[tuple[int, float, float]], unit: str = "update"
    ) -> Self:
        """From at least one point: a step, the value seen there, and the value due."""
        steps, *sides = zip(*points, strict=True)
        got, expected = (tuple(float(v) if math.isfinite(v) else None for v in s) for s in sides)
        return cls(name, tuple(map(int, steps)), got, expected, unit)


class Finding(NamedTuple):
    outcome: Outcome
    message: str = ""
    parts: tuple[tuple[str, "Finding"], ...] = ()
    """Of a case that runs per part of a target, such as per format: those that did not pass."""
    trajectory: Trajectory | None = None


class CaseRun(NamedTuple):
    finding: Finding
    output: str
    """The end of what was printed."""
    seconds: float


def worst(findings: Iterable[Finding]) -> Finding:
    return min(findings, key=lambda finding: list(Outcome).index(finding.outcome))
