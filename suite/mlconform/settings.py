"""The options of a run, which `mlconform run` and the pytest plugin share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlconform.adapter import DEVICES, Device
from mlconform.errors import UsageError, unknown
from mlconform.loading import check_target_name
from mlconform.project_file import read_defaults
from mlconform.report.files import typed_path, writable
from mlconform.report.known_failures import KnownFailure, read_known_failures
from mlconform.report.views import VIEWS
from mlconform.spec import find_component, find_requirement, specs

DEFAULT_TARGET = "reference"
DEFAULT_TIMEOUT = 120.0

TARGET_HELP = (
    "a name from `mlconform list`, module:attribute or path/to/file.py:attribute "
    f"(default: {DEFAULT_TARGET})"
)

# Arguments for argparse. Values are checked below, because pytest's parser would exit with 4.
OPTIONS: Mapping[str, Mapping[str, Any]] = {
    "component": {
        "action": "append",
        "metavar": "NAME",
        "help": "run this contract only; may be repeated",
    },
    "requirement": {
        "action": "append",
        "metavar": "ID",
        "help": "check this requirement only; may be repeated",
    },
    "device": {
        "action": "append",
        "metavar": "|".join(DEVICES),
        "help": "run on this device, and fail without it; may be repeated "
        "(default: the CPU and GPU, where present and declared)",
    },
    "json": {"metavar": "FILE", "help": "write the report as JSON"},
    "html": {"metavar": "FILE", "help": "write the report as one HTML page"},
    "markdown": {"metavar": "FILE", "help": "write the report as Markdown"},
    "junit": {"metavar": "FILE", "help": "write the report as JUnit XML"},
    "known-failures": {"metavar": "FILE", "help": "a TOML file of the failures to expect"},
    "require-capability": {
        "action": "append",
        "metavar": "NAME",
        "help": "fail unless the target declares this capability; may be repeated",
    },
    "strict": {"action": "store_true", "help": "let a broken SHOULD fail the run too"},
    "thorough": {"action": "store_true", "help": "try many more generated examples"},
    "timeout": {
        "metavar": "SECONDS",
        "help": f"how long one call may take before it has hung (default: {DEFAULT_TIMEOUT:g})",
    },
}


@dataclass(frozen=True)
class Settings:
    target: str = DEFAULT_TARGET
    name: str = DEFAULT_TARGET
    """The target in a report: as in pyproject.toml, if it is that one, from whatever folder."""
    components: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()
    devices: tuple[Device, ...] = ()
    reports: Mapping[str, Path] = field(default_factory=dict)
    known_failures: tuple[KnownFailure, ...] = ()
    required_capabilities: tuple[str, ...] = ()
    strict: bool = False
    thorough: bool = False
    timeout: float = DEFAULT_TIMEOUT


def parse_settings(typed: Callable[[str], Any]) -> Settings:
    """Check what the user asked for. `typed` gives the value of "target" or of one of `OPTIONS`."""
    defaults = read_defaults(OPTIONS, typed("target"))
    if typed("component") or typed("requirement"):
        defaults |= {"component": None, "requirement": None}

    def option(name: str) -> Any:
        return defaults.get(name) if typed(name) in (None, False) else typed(name)

    target = DEFAULT_TARGET if option("target") is None else option("target")
    check_target_name(target)
    components = [find_component(name).component for name in option("component") or ()]
    requirements = [find_requirement(name) for name in option("requirement") or ()]
    for requirement in requirements:
        if components and requirement.component not in components:
            raise UsageError(
                f"{requirement.id} is of the component {requirement.component}, "
                "which is not among those asked for. Add it, or name no component."
            )
    known = option("known-failures")
    return Settings(
        target=target,
        name=defaults.get("name", target),
        components=tuple(components or {requirement.component for requirement in requirements}),
        requirements=tuple(requirement.id for requirement in requirements),
        devices=tuple(map(_device, option("device") or ())),
        reports=_report_files(option),
        known_failures=() if known is None else read_known_failures(typed_path(known)),
        required_capabilities=tuple(map(_capability, option("require-capability") or ())),
        strict=bool(option("strict")),
        thorough=bool(option("thorough")),
        timeout=DEFAULT_TIMEOUT if option("timeout") is None else _seconds(option("timeout")),
    )


def _device(name: str) -> Device:
    for device in DEVICES:
        if device == name.lower():
            return device
    raise UsageError(unknown("device", name, DEVICES))


def _capability(name: str) -> str:
    choices = sorted({capability for spec in specs().values() for capability in spec.capabilities})
    if name.lower() not in choices:
        raise UsageError(unknown("capability", name, choices))
    return name.lower()


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(f"The timeout is {text!r}. Give a number of seconds above 0.")
    return seconds


def _report_files(option: Callable[[str], Any]) -> dict[str, Path]:
    known, files = option("known-failures"), {}
    taken = [] if known is None else [(known, "the known-failures file")]
    for view in VIEWS:
        if (name := option(view)) is not None:
            files[view] = writable(name, taken, f".{view}")
            taken.append((name, f"the {view} report too"))
    return files
