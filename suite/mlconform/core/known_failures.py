"""The TOML file in which a user lists the failures that they expect."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from mlconform.core.adapter import DEVICES
from mlconform.core.checks import cases_of
from mlconform.core.errors import UsageError, unknown
from mlconform.core.outcome import PART_OF, CaseKey, Excuse, FailureKind
from mlconform.core.plan import Profile
from mlconform.core.spec import Requirement, find_requirement
from mlconform.core.toml_file import read_toml

FORMAT = 1
_KEYS = ("reason", "kind", "case", "device", "versions", "python")


@dataclass(frozen=True)
class KnownFailure:
    requirement: str
    reason: str
    case: str | None = None
    device: str | None = None
    versions: str | None = None
    python: str | None = None
    kind: FailureKind | None = None

    @property
    def excuse(self) -> Excuse:
        return Excuse(self.reason, self.kind)

    def covers(self, key: CaseKey, profile: Profile) -> bool:
        return (
            key.requirement == self.requirement
            and self.case in (None, key.case, key.case.partition(PART_OF)[0])
            and self.device in (None, key.device)
            and self.covers_version(profile)
        )

    @property
    def part(self) -> str:
        return (self.case or "").partition(PART_OF)[2]

    def covers_python(self, version: str) -> bool:
        # A build from a branch adds a plus.
        return SpecifierSet(self.python or "").contains(version.rstrip("+"), prereleases=True)

    def covers_version(self, profile: Profile) -> bool:
        if not self.covers_python(profile.python):
            return False
        if self.versions is None:
            return True
        version = next(iter(profile.packages.values()), None)
        if version is None:
            raise UsageError(
                f"The known failure {self.requirement} has `versions`, but the framework's "
                "version is unknown. Put its installed distribution first in the adapter's "
                "`packages`."
            )
        return SpecifierSet(self.versions).contains(version, prereleases=True)


def read_known_failures(path: Path) -> tuple[KnownFailure, ...]:
    advice = (
        'An entry is an [ID] line and a line reason = "..."; write [[ID]] for each of several '
        "entries with one ID."
    )
    try:
        return tuple(parse_known_failures(read_toml(path, advice)))
    except UsageError as error:
        raise UsageError(f"Cannot use the known-failures file {str(path)!r}. {error}") from None


def parse_known_failures(document: dict[str, Any]) -> Iterator[KnownFailure]:
    version = document.pop("format", FORMAT)
    if type(version) is not int or version != FORMAT:
        raise UsageError(
            f"Its format is {version!r}, and this mlconform reads `format = {FORMAT}`. "
            "If a newer mlconform wrote it, upgrade."
        )
    for name, value in document.items():
        requirement = find_requirement(name)
        for table in value if isinstance(value, list) and value else [value]:
            try:
                yield _entry(requirement, table)
            except UsageError as error:
                raise UsageError(f"In [{name}]: {error}") from None


def _entry(requirement: Requirement, table: object) -> KnownFailure:
    if not isinstance(table, dict):
        raise UsageError(f'Write a line [{requirement.id}], then a line reason = "...".')
    for key, value in table.items():
        if key not in _KEYS:
            raise UsageError(unknown("key", key, _KEYS))
        if not isinstance(value, str):
            raise UsageError(f"`{key}` is {value!r}. Make it one quoted string.")
    if not table.get("reason", "").strip():
        raise UsageError('There is no reason. Add reason = "...".')
    cases = [case.name for case in cases_of(requirement)]
    for key, choices in (("device", DEVICES), ("case", cases)):
        if key in table:
            name, mark, part = table[key].strip().partition(PART_OF)
            if name.lower() not in choices or (mark and (key == "device" or not part)):
                raise UsageError(unknown(key, table[key].strip().lower(), choices))
            table[key] = name.lower() + mark + part
    if "kind" in table:
        kind = re.sub(r"[ _]", "-", table["kind"].strip().lower())
        if kind not in list(FailureKind):
            raise UsageError(unknown("kind", kind, list(map(str, FailureKind))))
        table["kind"] = FailureKind(kind)
    for key in ("versions", "python"):
        try:
            SpecifierSet(table.get(key, ""))
        except InvalidSpecifier:
            raise UsageError(
                f'`{key}` is {table[key]!r}. Write a range such as ">=1.2,<2" or "==1.2.3".'
            ) from None
    return KnownFailure(requirement.id, **table)
