"""A known-failures file that fits a report, with all that still holds of an earlier one."""

from collections.abc import Iterator
from dataclasses import replace

from mlconform.adapter import Device
from mlconform.outcome import PART_OF, CaseKey, Outcome
from mlconform.report.known_failures import FORMAT, KnownFailure
from mlconform.report.known_failures_text import Block, Piece, join, split
from mlconform.report.model import CaseResult, Report
from mlconform.report.plan import Profile
from mlconform.report.terminal import printable
from mlconform.spec import find_requirement

_LONGEST_REASON = 160
_FINE = (Outcome.PASSED, Outcome.UNSUPPORTED)


def updated(text: str, report: Report) -> str:
    """`text` is a valid known-failures file, or empty. Its comments and reasons stay."""
    cases = {
        CaseKey(result.requirement, case.name, result.device): case
        for result in report.results
        for case in result.cases
    }
    pieces: list[Piece] = []
    for piece in split(text or f"format = {FORMAT}"):
        pieces += [piece] if isinstance(piece, str) else _what_is_left(piece, cases, report)
    entries = [piece.entry for piece in pieces if isinstance(piece, Block)]
    for key, case in cases.items():
        if case.outcome.broke and not any(e.covers(key, _profile(report, e)) for e in entries):
            entries.append(_entry(key, case, cases))
            _insert(pieces, Block.of(entries[-1]))
    return join(pieces)


def _profile(report: Report, entry: KnownFailure) -> Profile:
    component = find_requirement(entry.requirement).component
    names = next((v.packages for v in report.verdicts if v.component == component), ())
    return Profile((), {name: report.environment.packages.get(name) for name in names}, (), {})


def _what_is_left(
    block: Block, cases: dict[CaseKey, CaseResult], report: Report
) -> Iterator[Block]:
    entry = block.entry
    holds = _where_it_holds(entry, cases, _profile(report, entry))
    if all(holds.values()):
        yield block
    elif entry.device is None:
        # An entry without a device was seen on the CPU, of which this run may say nothing.
        yield from (block.only_on(name) for name, does in ({"cpu": True} | holds).items() if does)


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
    devices: set[Device] = {other.device for other in cases if other.requirement == key.requirement}
    devices.add("cpu")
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
    # The frames of a traceback are indented, and the exception follows them.
    unindented = (each for each in lines[1:] if not each.startswith(" "))
    line = next(unindented, lines[0]) if lines[0].endswith("raised:") else lines[0]
    return line if len(line) <= _LONGEST_REASON else line[: _LONGEST_REASON - 3] + "..."


def _insert(pieces: list[Piece], new: Block) -> None:
    """After the other entries of its requirement, and under their spelling of the ID."""
    for position, piece in reversed(list(enumerate(pieces, 1))):
        if isinstance(piece, Block) and piece.entry.requirement == new.name:
            pieces[position:position] = ["\n", replace(new, name=piece.name)]
            return
    pieces += ["\n", new]
