"""What a run knows before its first check: the target's declarations and the cases."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from mlconform.core.adapter import Device
from mlconform.core.outcome import PART_OF, CaseKey, Excuse, Finding, Outcome
from mlconform.core.spec import find_requirement


@dataclass(frozen=True)
class Profile:
    """What one adapter declares, as found on this machine."""

    capabilities: tuple[str, ...]
    packages: Mapping[str, str | None]
    devices: tuple[Device, ...]
    """The devices that this run uses."""
    unused_devices: Mapping[Device, str]
    """The others, each with the reason."""
    python: str = platform.python_version()


@dataclass(frozen=True)
class PlannedCase:
    key: CaseKey
    per_device: bool
    selected: bool
    settled: Finding | None = None
    """The result, if it is certain without running the case."""
    known: Excuse | None = None
    """Why the case is expected to break."""
    known_parts: Mapping[str, Excuse] = field(default_factory=dict)
    """The same for single parts of it."""

    @property
    def component(self) -> str:
        return find_requirement(self.key.requirement).component

    def split(self, finding: Finding) -> list[tuple[Self, Finding]]:
        """Each part that did not pass, or is expected not to, counts as a case of its own."""
        parts = dict(finding.parts)
        if parts or finding.outcome in (Outcome.PASSED, Outcome.UNSUPPORTED):
            rest = Finding(Outcome.PASSED) if parts else finding
            parts = dict.fromkeys(self.known_parts, rest) | parts
        split = [(self._part(name), each) for name, each in parts.items()]
        if all(each.outcome is not finding.outcome for each in parts.values()):
            split.insert(0, (self, finding))
        return split

    def _part(self, name: str) -> Self:
        key = self.key._replace(case=f"{self.key.case}{PART_OF}{name}")
        return replace(self, key=key, known=self.known_parts.get(name, self.known))


@dataclass(frozen=True)
class Plan:
    profiles: Mapping[str, Profile]
    cases: Mapping[CaseKey, PlannedCase]

    @property
    def to_run(self) -> list[PlannedCase]:
        return [case for case in self.cases.values() if case.selected and not case.settled]

    def case_for(self, key: CaseKey) -> PlannedCase:
        """Also for a device that this run does not use."""
        if key in self.cases:
            return self.cases[key]
        reason = self.profiles[find_requirement(key.requirement).component].unused_devices
        skip = Finding(Outcome.NOT_RUN, f"Not run on {key.device}: {reason[key.device]}.")
        return PlannedCase(key, per_device=True, selected=True, settled=skip)
