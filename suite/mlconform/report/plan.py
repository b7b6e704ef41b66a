"""What a run knows before its first check: the target's declarations and the cases."""

from collections.abc import Mapping
from dataclasses import dataclass

from mlconform.adapter import Device
from mlconform.outcome import CaseKey, Finding


@dataclass(frozen=True)
class Profile:
    """What one adapter declares, as found on this machine."""

    capabilities: tuple[str, ...]
    packages: Mapping[str, str | None]
    devices: tuple[Device, ...]
    """The devices that this run uses."""
    unused_devices: Mapping[Device, str]
    """The others, each with the reason."""


@dataclass(frozen=True)
class PlannedCase:
    key: CaseKey
    per_device: bool
    selected: bool
    settled: Finding | None = None
    """The result, if it is certain without running the case."""
    known_reason: str | None = None
    """Why the case is expected to break."""


@dataclass(frozen=True)
class Plan:
    profiles: Mapping[str, Profile]
    cases: Mapping[CaseKey, PlannedCase]
