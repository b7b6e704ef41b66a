"""The requirements, read from each contract's `spec.toml`."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from mlconform.errors import UsageError, unknown

CONTRACTS_FOLDER = Path(__file__).parent / "contracts"


class Level(StrEnum):
    MUST = "MUST"
    SHOULD = "SHOULD"


@dataclass(frozen=True)
class Requirement:
    id: str
    component: str
    level: Level
    statement: str
    why: str
    causes: tuple[str, ...]
    needs: tuple[str, ...]
    since: int


@dataclass(frozen=True)
class Spec:
    component: str
    version: int
    capabilities: Mapping[str, str]
    requirements: Mapping[str, Requirement]


def _read(path: Path) -> Spec:
    document = tomllib.loads(path.read_text(encoding="utf-8"))
    component = path.parent.name
    requirements = {
        name: Requirement(
            id=name,
            component=component,
            level=Level(table.pop("level")),
            causes=tuple(table.pop("causes")),
            needs=tuple(table.pop("needs", ())),
            **table,
        )
        for name, table in document["requirements"].items()
    }
    return Spec(component, document["version"], document["capabilities"], requirements)


@functools.cache
def specs() -> Mapping[str, Spec]:
    """Every contract's spec, by component."""
    paths = sorted(CONTRACTS_FOLDER.glob("*/spec.toml"))
    return {spec.component: spec for spec in map(_read, paths)}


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
