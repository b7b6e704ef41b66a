"""A known-failures file that fits a report, with all that still holds of an earlier one."""

from collections.abc import Iterator, Sequence
from typing import Any

import tomlkit

from mlconform.outcome import PART_OF, CaseKey, Outcome
from mlconform.report.known_failures import FORMAT, KnownFailure, parse_known_failures
from mlconform.report.model import CaseResult, Report
from mlconform.report.plan import Profile
from mlconform.report.terminal import printable
from mlconform.spec import find_requirement

_LONGEST_REASON = 160
_FINE = (Outcome.PASSED, Outcome.UNSUPPORTED)


def updated(text: str, report: Report) -> str:
    """`text` is a valid known-failures file, or empty. Its comments and reasons stay."""
    document = tomlkit.parse(text or f"format = {FORMAT}\n")
    cases = {
        CaseKey(result.requirement, case.name, result.device): case
        for result in report.results
        for case in result.cases
    }
    profile = Profile((), report.environment.packages, (), {})
    kept: list[KnownFailure] = []
    for name in [key for key in document if key != "format"]:
        for table in list(_tables(document, name)):
            (entry,) = parse_known_failures({name: table.unwrap()})
            holds = _where_it_holds(entry, cases, profile)
            if not any(holds.values()) and holds:
                _remove(document, name, table)
                continue
            if not all(holds.values()):
                table["device"] = next(device for device, does in holds.items() if does)
            kept += parse_known_failures({name: table.unwrap()})
    for key, case in cases.items():
        if case.outcome.broke and not any(entry.covers(key, profile) for entry in kept):
            kept.append(entry := _entry(key, case, cases))
            _add(document, entry)
    return tomlkit.dumps(document)


def _tables(document: Any, name: str) -> Sequence[Any]:
    return value if isinstance(value := document[name], list) else [value]


def _where_it_holds(
    entry: KnownFailure, cases: dict[CaseKey, CaseResult], profile: Profile
) -> dict[str, bool]:
    """By device. What did not run, or gave no answer, may still fail."""
    holds: dict[str, bool] = {}
    for key, case in cases.items():
        whole = key.case.partition(PART_OF)[0]
        its_part = key._replace(case=f"{whole}{PART_OF}{entry.part}")
        if entry.covers(key, profile):
            holds[key.device] = holds.get(key.device, False) or case.outcome not in _FINE
        elif entry.part and entry.covers(its_part, profile):
            is_open = key.case == whole and case.outcome not in _FINE
            holds[key.device] = holds.get(key.device, False) or is_open
    return holds


def _entry(key: CaseKey, case: CaseResult, cases: dict[CaseKey, CaseResult]) -> KnownFailure:
    devices = {other.device for other in cases if other.requirement == key.requirement}
    twins = (cases.get(key._replace(device=device)) for device in devices)
    is_everywhere = all(twin and twin.outcome.broke for twin in twins)
    return KnownFailure(
        key.requirement,
        case.known_reason or f"To be explained: {_gist(case)}",
        None if key.case == "default" else key.case,
        None if is_everywhere else key.device,
    )


def _gist(case: CaseResult) -> str:
    lines = printable(case.message).strip().splitlines() or [case.outcome]
    line = lines[-1] if lines[0].endswith("raised:") else lines[0]
    return line if len(line) <= _LONGEST_REASON else line[: _LONGEST_REASON - 3] + "..."


def _remove(document: Any, name: str, table: Any) -> None:
    tables = _tables(document, name)
    if len(tables) == 1:
        del document[name]
    else:
        del document[name][next(n for n, each in enumerate(tables) if each is table)]


def _add(document: Any, entry: KnownFailure) -> None:
    table = tomlkit.table()
    table.update(dict(_fields(entry)))
    names = (key for key in document if key != "format")
    name = next((key for key in names if find_requirement(key).id == entry.requirement), None)
    if name is None:
        document[entry.requirement] = table
    elif isinstance(document[name], list):
        document[name].append(table)
    else:
        several = tomlkit.aot()
        several.extend([document[name], table])
        document[name] = several


def _fields(entry: KnownFailure) -> Iterator[tuple[str, str]]:
    for key in ("case", "device", "reason"):
        if value := getattr(entry, key):
            yield key, value
