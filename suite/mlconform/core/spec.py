"""The requirements, read from each contract's `spec.toml`."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from mlconform.core.contracts import Contract, contracts
from mlconform.core.errors import UsageError, unknown
from mlconform.core.toml_file import read_toml


class Level(StrEnum):
    MUST = "MUST"
    SHOULD = "SHOULD"


@dataclass(frozen=True)
class Cause:
    text: str
    cases: tuple[str, ...] = ()
    """Those whose failure it explains. With none, it explains any."""

    def explains(self, failed: Collection[str]) -> bool:
        return any(name in self.cases or not self.cases for name in failed)

    def __str__(self) -> str:
        return f"[{', '.join(self.cases)}] {self.text}" if self.cases else self.text


@dataclass(frozen=True)
class Requirement:
    id: str
    component: str
    level: Level
    statement: str
    why: str
    causes: tuple[Cause, ...]
    needs: tuple[str, ...]
    since: int


@dataclass(frozen=True)
class Spec:
    component: str
    version: int
    capabilities: Mapping[str, str]
    requirements: Mapping[str, Requirement]


def _read(contract: Contract) -> Spec:
    path = contract.folder / "spec.toml"
    try:
        document = read_toml(path)
        _require_keys(document, {"version", "requirements"}, {"capabilities"})
        capabilities = document.get("capabilities", {})
        requirements = {
            name: _requirement(contract.component, name, table, capabilities)
            for name, table in document["requirements"].items()
        }
        if not requirements:
            raise UsageError("It has no requirement.")
    except UsageError as error:
        raise UsageError(f"Cannot use the contract in {path}. {error}") from None
    return Spec(contract.component, document["version"], capabilities, requirements)


def _requirement(
    component: str, name: str, table: dict[str, Any], capabilities: Collection[str]
) -> Requirement:
    try:
        if not re.fullmatch(r"[A-Z]+-(0[0-9]|[1-9][0-9]+)", name):
            raise UsageError("An ID is capitals, a hyphen and two digits, as in EMA-01.")
        _require_keys(table, {"level", "statement", "why", "causes", "since"}, {"needs"})
        if table["level"] not in list(Level):
            raise UsageError(unknown("level", str(table["level"]), list(Level)))
        lists = {key: table.get(key, []) for key in ("causes", "needs")}
        for key in (key for key, value in lists.items() if not isinstance(value, list)):
            raise UsageError(f"`{key}` is {table[key]!r}. Make it a list of quoted strings.")
        for need in (need for need in lists["needs"] if need not in capabilities):
            raise UsageError(unknown("capability", need, capabilities))
        lists["causes"] = [_cause(each) for each in lists["causes"]]
    except UsageError as error:
        raise UsageError(f"In [requirements.{name}]: {error}") from None
    fields: dict[str, Any] = {key: tuple(names) for key, names in lists.items()}
    fields["level"] = Level(table["level"])
    return Requirement(name, component, **table | fields)


def _cause(value: object) -> Cause:
    match value:
        case str(text):
            return Cause(text)
        case {"cases": list(cases), "text": str(text), **others} if not others:
            return Cause(text, tuple(cases))
    raise UsageError(
        f'A cause is {value!r}. Make it a quoted string, or {{ cases = ["..."], text = "..." }}.'
    )


def _require_keys(table: Collection[str], required: set[str], optional: set[str]) -> None:
    for key in sorted(set(table) - required - optional):
        raise UsageError(unknown("key", key, sorted(required | optional)))
    for key in sorted(required.difference(table)):
        raise UsageError(f"`{key}` is missing.")


@functools.cache
def specs() -> Mapping[str, Spec]:
    """Every contract's spec, by component."""
    found = {component: _read(contract) for component, contract in contracts().items()}
    owners: dict[str, str] = {}
    for spec in found.values():
        for name in spec.requirements:
            if owners.setdefault(name, spec.component) != spec.component:
                raise UsageError(
                    f"The contracts {owners[name]!r} and {spec.component!r} both define {name}. "
                    "Give one of them another prefix, or uninstall it."
                )
    return found


def find_component(name: str) -> Spec:
    if (spec := specs().get(name.strip().lower())) is None:
        raise UsageError(unknown("component", name, specs()))
    return spec


def statement_of(name: str) -> str:
    """Empty for a requirement that only a later release has."""
    found = (spec.requirements[name] for spec in specs().values() if name in spec.requirements)
    return next((requirement.statement for requirement in found), "")


def find_requirement(name: str) -> Requirement:
    """Look up an ID as a person types it: `EMA-08`, `ema-08` and `ema-8` are the same."""
    prefix, _, number = name.strip().upper().rpartition("-")
    for spec in specs().values():
        if requirement := spec.requirements.get(f"{prefix}-{number.zfill(2)}"):
            return requirement
    ranges = (f"{min(spec.requirements)} to {max(spec.requirements)}" for spec in specs().values())
    raise UsageError(f"Unknown requirement {name!r}. The IDs are {', '.join(ranges)}.")
