"""Tie a check to its requirement, and list a contract's checks."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

from mlconform.core.adapter import Device
from mlconform.core.contracts import contracts
from mlconform.core.errors import UsageError
from mlconform.core.outcome import CaseKey
from mlconform.core.spec import Requirement, find_requirement, specs

_Function = TypeVar("_Function", bound=Callable[..., None])
_ATTRIBUTE = "mlconform_check"
_USUAL_SECONDS = 0.1


@dataclass(frozen=True)
class Case:
    """One run of a check. Users store its name in known-failures files: never rename one."""

    name: str
    needs: tuple[str, ...]
    arguments: Mapping[str, object]


@dataclass(frozen=True)
class Check:
    function: Callable[..., None]
    requirement: Requirement
    cases: tuple[Case, ...]
    per_device: bool
    seconds: float
    shares: str | None

    def keys(self, devices: Iterable[Device]) -> Iterator[CaseKey]:
        """A check that computes on no device is filed under the CPU."""
        used: tuple[Device, ...] = tuple(devices) if self.per_device else ("cpu",)
        for case in self.cases:
            yield from (CaseKey(self.requirement.id, case.name, device) for device in used)


def case(name: str, /, *, needs: Iterable[str] = (), **arguments: object) -> Case:
    """A case that applies if the target has its requirement's capabilities and `needs`."""
    return Case(name, tuple(needs), arguments)


def each(argument: str, values: Iterable[str], *, needs: Iterable[str] = ()) -> list[Case]:
    """One case per value, named after it."""
    return [case(value, needs=needs, **{argument: value}) for value in values]


def requirement(
    requirement_id: str, *cases: Case, seconds: float = _USUAL_SECONDS, shares: str | None = None
) -> Callable[[_Function], _Function]:
    """Make a function a check. With a `device` parameter, it runs once per device.

    Args:
        requirement_id: The requirement in spec.toml that it checks.
        cases: The arguments to call it with. Without any, it has one case, "default".
        seconds: About how long a case takes. Long cases start first.
        shares: A name for slow work that a harness keeps for later checks. Cases with the same
            name run in one process, one after the other.
    """

    def declare(function: _Function) -> _Function:
        function.__dict__[_ATTRIBUTE] = Check(
            function,
            find_requirement(requirement_id),
            cases or (case("default"),),
            per_device="device" in inspect.signature(function).parameters,
            seconds=seconds,
            shares=shares,
        )
        return function

    return declare


def check_of(function: object) -> Check | None:
    check = vars(function).get(_ATTRIBUTE) if inspect.isfunction(function) else None
    return check if isinstance(check, Check) else None


def checks_package(component: str) -> ModuleType:
    return importlib.import_module(contracts()[component].checks_package)


@functools.cache
def checks_of(component: str) -> tuple[Check, ...]:
    """Those in the modules of the contract's package `checks`."""
    try:
        package = checks_package(component)
        found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        modules = [importlib.import_module(module.name) for module in found]
    except Exception as error:
        raise UsageError(
            f"The checks of the contract {component!r} do not import. "
            f"{type(error).__name__}: {error}"
        ) from error
    if not hasattr(package, "smoke"):
        raise UsageError(f"{package.__name__} has no function smoke(adapter, device). Define it.")
    values = (value for module in modules for value in vars(module).values())
    checks = tuple({id(check): check for check in map(check_of, values) if check}.values())
    _require_cases_of_every_requirement(component, checks)
    return checks


def _require_cases_of_every_requirement(component: str, checks: Iterable[Check]) -> None:
    """A target would otherwise conform to a requirement, or a case, that never ran."""
    spec = specs()[component]
    for each_requirement in spec.requirements.values():
        cases = [
            c for check in checks if check.requirement == each_requirement for c in check.cases
        ]
        where = f"{each_requirement.id} of the contract {component!r}"
        if not cases:
            raise UsageError(f"{where} has no check. Write one, or take it out of spec.toml.")
        if len({case.name for case in cases}) < len(cases):
            raise UsageError(f"{where} has two cases of one name. Give each its own with case().")
        for name in {need for case in cases for need in case.needs} - spec.capabilities.keys():
            raise UsageError(f"A case of {where} needs {name!r}, which spec.toml does not define.")
        explained = {name for cause in each_requirement.causes for name in cause.cases}
        for name in explained - {case.name for case in cases}:
            raise UsageError(f"A cause of {where} is for the case {name!r}, which no check has.")


def cases_of(requirement: Requirement) -> list[Case]:
    checks = checks_of(requirement.component)
    return [case for check in checks if check.requirement == requirement for case in check.cases]


def find_case(key: CaseKey) -> tuple[Check, Case]:
    return _cases_by_name(find_requirement(key.requirement).component)[key.requirement, key.case]


@functools.cache
def _cases_by_name(component: str) -> Mapping[tuple[str, str], tuple[Check, Case]]:
    return {
        (check.requirement.id, case.name): (check, case)
        for check in checks_of(component)
        for case in check.cases
    }
