"""Tie a check to its requirement, and list the checks without running pytest."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from mlconform.spec import CONTRACTS_FOLDER, Requirement, find_requirement

_Function = TypeVar("_Function", bound=Callable[..., None])
_ATTRIBUTE = "mlconform_check"


@dataclass(frozen=True)
class Case:
    """One run of a check. Users store its name in known-failures files: never rename one."""

    name: str
    needs: tuple[str, ...]
    arguments: Mapping[str, object]


@dataclass(frozen=True)
class Check:
    requirement: Requirement
    cases: tuple[Case, ...]
    per_device: bool


def case(name: str, /, *, needs: Iterable[str] = (), **arguments: object) -> Case:
    """A case that applies if the target has its requirement's capabilities and `needs`."""
    return Case(name, tuple(needs), arguments)


def each(argument: str, values: Iterable[str], *, needs: Iterable[str] = ()) -> list[Case]:
    """One case per value, named after it."""
    return [case(value, needs=needs, **{argument: value}) for value in values]


def requirement(requirement_id: str, *cases: Case) -> Callable[[_Function], _Function]:
    """Make a test function a check. With a `device` parameter, it runs once per device."""

    def declare(function: _Function) -> _Function:
        function.__dict__[_ATTRIBUTE] = Check(
            find_requirement(requirement_id),
            cases or (case("default"),),
            per_device="device" in inspect.signature(function).parameters,
        )
        return function

    return declare


def check_of(function: object) -> Check | None:
    check = getattr(function, _ATTRIBUTE, None)
    return check if isinstance(check, Check) else None


@functools.cache
def checks_of(component: str) -> tuple[Check, ...]:
    """All of a contract's checks, whatever part of them pytest was asked to collect."""
    modules = [
        importlib.import_module(f"mlconform.contracts.{component}.{path.stem}")
        for path in sorted((CONTRACTS_FOLDER / component).glob("test_*.py"))
    ]
    found = (check_of(value) for module in modules for value in vars(module).values())
    return tuple(check for check in found if check)


def cases_of(requirement: Requirement) -> list[Case]:
    checks = checks_of(requirement.component)
    return [case for check in checks if check.requirement == requirement for case in check.cases]
