"""The report. Its fields are the JSON format: see `schema.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Self

from mlconform.core.adapter import Device
from mlconform.core.outcome import PART_OF, Excuse, FailureKind, Finding, Outcome, Trajectory
from mlconform.core.plan import PlannedCase
from mlconform.core.spec import Level


class ExitStatus(IntEnum):
    OK = 0
    BROKEN = 1
    NO_ANSWER = 2


class Conformance(StrEnum):
    CONFORMANT = "conformant"
    INCOMPLETE = "incomplete"
    NOT_CONFORMANT = "not_conformant"


@dataclass(frozen=True)
class CaseResult:
    name: str
    outcome: Outcome
    message: str
    known_reason: str | None
    """Set if the case broke and the known-failures file says so."""
    trajectory: Trajectory | None = None
    """Set if a value diverged over the steps."""
    known_kind: FailureKind | None = None

    @classmethod
    def of(cls, planned: PlannedCase, finding: Finding) -> Self:
        reason, kind = planned.known if planned.known and finding.outcome.broke else (None, None)
        name = planned.key.case
        return cls(name, finding.outcome, finding.message, reason, finding.trajectory, kind)

    @property
    def excuse(self) -> Excuse | None:
        return Excuse(self.known_reason, self.known_kind) if self.known_reason else None

    @property
    def is_trouble(self) -> bool:
        return self.outcome.broke or self.outcome is Outcome.ERROR

    @property
    def is_wrong_result(self) -> bool:
        """A requirement's likely causes are about these. An exception names its own."""
        return self.outcome is Outcome.FAILED and "() raised:\n" not in self.message


@dataclass(frozen=True)
class Result:
    """One requirement on one device."""

    requirement: str
    component: str
    level: Level
    device: Device
    outcome: Outcome
    known: bool
    message: str
    rerun: str
    cases: tuple[CaseResult, ...]

    @property
    def parts_left_out(self) -> list[CaseResult]:
        """Such as the combinations of features that the target refuses."""
        parts = (case for case in self.cases if PART_OF in case.name)
        skipped = [part for part in parts if part.outcome is Outcome.UNSUPPORTED]
        return [] if self.outcome.skipped else skipped


@dataclass(frozen=True)
class Verdict:
    component: str
    device: Device
    verdict: Conformance
    spec_version: int
    capabilities: tuple[str, ...]
    not_applicable: int
    packages: tuple[str, ...] = ()
    """Those of the environment that this component's adapter names. The first is the framework."""


@dataclass(frozen=True)
class DeviceNotRun:
    component: str
    device: Device
    reason: str


@dataclass(frozen=True)
class Problem:
    """One reason why the exit status is not 0."""

    status: ExitStatus
    message: str


@dataclass(frozen=True)
class Environment:
    python: str
    platform: str
    packages: Mapping[str, str | None]


@dataclass(frozen=True)
class Report:
    target: str
    environment: Environment
    results: tuple[Result, ...]
    verdicts: tuple[Verdict, ...]
    devices_not_run: tuple[DeviceNotRun, ...]
    problems: tuple[Problem, ...]
    strict: bool = False

    @property
    def troubles(self) -> list[Result]:
        """What broke or ended in an error: the new before the known, and MUST before SHOULD."""
        found = [result for result in self.results if any(c.is_trouble for c in result.cases)]
        return sorted(found, key=lambda result: (result.known, result.level is not Level.MUST))

    @property
    def exit_status(self) -> ExitStatus:
        return max((problem.status for problem in self.problems), default=ExitStatus.OK)


def need_names(cases: Sequence[CaseResult]) -> bool:
    """Whether a message must say which of a requirement's cases it is about."""
    return len(cases) > 1 or PART_OF in cases[0].name
