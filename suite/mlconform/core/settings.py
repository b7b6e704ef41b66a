"""The settings of a run. Each field names the option that sets it."""

import dataclasses
import functools
import math
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from mlconform.core.adapter import DEVICES, Device
from mlconform.core.errors import UsageError, unknown
from mlconform.core.known_failures import KnownFailure, read_known_failures
from mlconform.core.options import Kind, Option
from mlconform.core.outcome import CaseKey
from mlconform.core.output_files import typed_path, writable
from mlconform.core.project_file import read_defaults
from mlconform.core.spec import find_component, find_requirement, specs
from mlconform.core.targets import check_target_name

DEFAULT_TARGET = "reference"
DEFAULT_TIMEOUT = 120.0
SCRIPT = "script"
"""The contract whose target is a command."""

TARGET_HELP = (
    "a name from `mlconform list`, module:attribute or path/to/file.py:attribute "
    f"(default: {DEFAULT_TARGET})"
)
# JSON comes last, so that it tells of any other that could not be written.
REPORT_FORMATS = ("html", "markdown", "junit", "json")


def _device(name: str) -> str:
    if name.lower() not in DEVICES:
        raise UsageError(unknown("device", name, DEVICES))
    return name.lower()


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


def _workers(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal() or len(text) > 4:
        raise UsageError(f"-n is {text!r}. Give a number of workers below 10000, or `auto`.")
    return max(int(text), 1)


def _case_count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise UsageError(f"--durations is {text!r}. Give a number of cases, or 0 for all.")
    return int(text)


def _words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"Cannot split {text!r} into words: {str(error).lower()}.") from None


def _steps(text: str) -> int:
    if not text.isdecimal() or len(text) > 6 or not int(text):
        raise UsageError(f"--steps is {text!r}. Give a number of updates, from 1 to 999999.")
    return int(text)


def _existing(name: str) -> Path:
    if not name or not os.path.exists(path := typed_path(name)):  # noqa: PTH110 (a long name)
        raise UsageError(f"--writable names {name!r}, which does not exist. Make it first.")
    return path.resolve()


_of_a_command = functools.partial(Option, is_of_the_target=True, is_for_a_command=True)


@dataclass(frozen=True)
class Settings:
    target: str = DEFAULT_TARGET
    name: str = DEFAULT_TARGET
    """The target in a report: as in pyproject.toml, if it is that one, from whatever folder."""
    components: Annotated[
        tuple[str, ...],
        Option(
            "component",
            Kind.NAMES,
            "run this contract only",
            metavar="NAME",
            parse=lambda name: find_component(name).component,
            is_of_the_target=True,
        ),
    ] = ()
    requirements: Annotated[
        tuple[str, ...],
        Option(
            "requirement",
            Kind.NAMES,
            "check this requirement only",
            metavar="ID",
            parse=lambda name: find_requirement(name).id,
            is_of_the_target=True,
        ),
    ] = ()
    devices: Annotated[
        tuple[Device, ...],
        Option(
            "device",
            Kind.NAMES,
            "run on this device and fail without it, not on each CPU and GPU that is present",
            metavar="|".join(DEVICES),
            parse=_device,
        ),
    ] = ()
    json: Annotated[Path | None, Option("json", Kind.FILE, "write the report as JSON")] = None
    html: Annotated[Path | None, Option("html", Kind.FILE, "write it as one HTML page")] = None
    markdown: Annotated[Path | None, Option("markdown", Kind.FILE, "write it as Markdown")] = None
    junit: Annotated[Path | None, Option("junit", Kind.FILE, "write it as JUnit XML")] = None
    known_failures: Annotated[
        tuple[KnownFailure, ...],
        Option(
            "known-failures",
            Kind.FILE,
            "a TOML file of the failures to expect",
            parse=lambda name: read_known_failures(typed_path(name)),
            is_of_the_target=True,
        ),
    ] = ()
    required_capabilities: Annotated[
        tuple[str, ...],
        Option(
            "require-capability",
            Kind.NAMES,
            "fail unless the target declares this capability",
            metavar="NAME",
            parse=_capability,
            is_of_the_target=True,
        ),
    ] = ()
    strict: Annotated[bool, Option("strict", Kind.FLAG, "fail on a broken SHOULD too")] = False
    thorough: Annotated[bool, Option("thorough", Kind.FLAG, "try many more examples")] = False
    timeout: Annotated[
        float,
        Option(
            "timeout",
            Kind.NUMBER,
            f"how long one call may take before it has hung (default: {DEFAULT_TIMEOUT:g})",
            metavar="SECONDS",
            parse=_seconds,
        ),
    ] = DEFAULT_TIMEOUT
    workers: Annotated[
        int | None,
        Option(
            "workers",
            Kind.NUMBER,
            "how many cases may compute at once; 1 runs one case at a time "
            "(default: `auto`, one per core)",
            metavar="N",
            parse=_workers,
        ),
    ] = None
    no_fork: Annotated[
        bool, Option("no-fork", Kind.FLAG, "import the target anew in every process")
    ] = False
    durations: Annotated[
        int | None,
        Option(
            "durations",
            Kind.NUMBER,
            "show the N slowest cases; 0 shows all (without N: 10)",
            metavar="N",
            parse=_case_count,
            bare_value="10",
        ),
    ] = None
    command: Annotated[
        tuple[str, ...],
        _of_a_command("command", Kind.WORDS, "audit this training command", "COMMAND", _words),
    ] = ()
    resume_args: Annotated[
        tuple[str, ...],
        _of_a_command(
            "resume-args", Kind.WORDS, "what the command needs to resume", "ARGS", _words
        ),
    ] = ()
    steps: Annotated[
        int | None,
        _of_a_command(
            "steps",
            Kind.NUMBER,
            "stop each run after N updates (default: after two epochs and two saves)",
            "N",
            _steps,
        ),
    ] = None
    writable: Annotated[
        tuple[Path, ...],
        _of_a_command("writable", Kind.PATHS, "let the command change this", "PATH", _existing),
    ] = ()
    unconfined: Annotated[
        bool,
        _of_a_command("unconfined", Kind.FLAG, "run it even if the kernel cannot stop its writes"),
    ] = False
    folder: Path = Path()
    """The command's working directory."""

    @property
    def script(self) -> dict[str, Any] | None:
        names = ["folder", *(n for n, each in _OPTION_OF_FIELD.items() if each.is_for_a_command)]
        return {name: getattr(self, name) for name in names} if self.command else None

    @property
    def reports(self) -> dict[str, Path]:
        return {name: path for name in REPORT_FORMATS if (path := getattr(self, name))}

    def selects(self, key: CaseKey) -> bool:
        requirement = find_requirement(key.requirement)
        if self.requirements:
            return requirement.id in self.requirements
        return not self.components or requirement.component in self.components


_OPTION_OF_FIELD: Mapping[str, Option] = {
    field.name: option
    for field in dataclasses.fields(Settings)
    for option in getattr(field.type, "__metadata__", ())
}
OPTIONS: Mapping[str, Option] = {option.name: option for option in _OPTION_OF_FIELD.values()}


def parse_settings(typed: Callable[[str], Any]) -> Settings:
    """From a command line and pyproject.toml. `typed` gives "target" or one of `OPTIONS`."""
    if typed("target") and typed("command"):
        raise UsageError("There is both a target and a command. Give one of them.")
    values = read_defaults(OPTIONS, typed("target") or typed("command"))
    if typed("component") or typed("requirement"):
        values |= {"component": None, "requirement": None}
    values |= {n: typed(n) for n in ("target", *OPTIONS) if typed(n) not in (None, False)}
    if values.get("command"):
        return settings_from(values | {"target": values["command"]})
    for name in (n for n, each in OPTIONS.items() if each.is_for_a_command and values.get(n)):
        raise UsageError(f"`{name}` is for the audit of a command, and there is none. Give one.")
    check_target_name(values.setdefault("target", DEFAULT_TARGET))
    return settings_from(values)


def settings_from(typed: Mapping[str, Any]) -> Settings:
    """`typed` has "target" and any of `OPTIONS`, as a command line would give them."""
    values: dict[str, Any] = {
        field: option.value_of(typed[option.name])
        for field, option in _OPTION_OF_FIELD.items()
        if typed.get(option.name) is not None
    }
    components = values.get("components", ())
    requirements = [find_requirement(name) for name in values.get("requirements", ())]
    for requirement in requirements:
        if components and requirement.component not in components:
            raise UsageError(
                f"{requirement.id} is of the component {requirement.component}, "
                "which is not among those asked for. Add it, or name no component."
            )
    values["components"] = components or tuple(sorted({r.component for r in requirements}))
    values |= _report_files(typed) | {"folder": Path(typed.get("folder", ".")).resolve()}
    return Settings(typed["target"], typed.get("name", typed["target"]), **values)


def _report_files(typed: Mapping[str, Any]) -> dict[str, Path]:
    known, files = typed.get("known-failures"), {}
    taken = [] if known is None else [(known, "the known-failures file")]
    for form in REPORT_FORMATS:
        if (name := typed.get(form)) is not None:
            files[form] = writable(name, taken, f".{form}")
            taken.append((name, f"the {form} report too"))
    return files
