"""A known-failures file that fits a report, with all that still holds of an earlier one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from mlconform.core.adapter import Device
from mlconform.core.known_failures import FORMAT, KnownFailure
from mlconform.core.outcome import PART_OF, CaseKey, Outcome
from mlconform.core.plan import Profile
from mlconform.core.spec import find_requirement
from mlconform.report.known_failures_text import Block, Piece, join, split
from mlconform.report.model import CaseResult, Report
from mlconform.report.terminal import printable

_LONGEST_REASON = 160
_FINE = (Outcome.PASSED, Outcome.UNSUPPORTED)

_Name = tuple[str, str | None]
"""A requirement, and one of its cases or all of them."""


class _Cases:
    """A report's cases, by the names under which an entry can cover them."""

    def __init__(self, report: Report) -> None:
        self.all = {
            CaseKey(result.requirement, case.name, result.device): case
            for result in report.results
            for case in result.cases
        }
        self._by_name: dict[_Name, dict[Device, bool]] = defaultdict(dict)
        for key, case in self.all.items():
            for name in _names(key):
                seen = self._by_name[name]
                seen[key.device] = seen.get(key.device, False) or case.outcome not in _FINE

    def may_fail(self, requirement: str, case: str | None) -> dict[Device, bool]:
        """By device. What did not run, or gave no answer, may still fail."""
        seen = self._by_name.get((requirement, case), {})
        if case is None or PART_OF not in case:
            return seen
        # A part that passed is not in the report. Its case tells whether it was tried.
        whole = case.partition(PART_OF)[0]
        keys = (CaseKey(requirement, whole, device) for device in self.may_fail(requirement, whole))
        return {
            key.device: seen.get(key.device, False)
            or (key in self.all and self.all[key].outcome not in _FINE)
            for key in keys
        }


def _names(key: CaseKey) -> set[_Name]:
    return {(key.requirement, case) for case in (None, key.case, key.case.partition(PART_OF)[0])}


def updated(text: str, report: Report) -> str:
    """`text` is a valid known-failures file, or empty. Its comments and reasons stay."""
    cases = _Cases(report)
    pieces: list[Piece] = []
    for piece in split(text or f"format = {FORMAT}"):
        pieces += [piece] if isinstance(piece, str) else _what_is_left(piece, cases, report)
    covered = {
        (entry.requirement, entry.case, entry.device)
        for entry in (piece.entry for piece in pieces if isinstance(piece, Block))
        if cases.may_fail(entry.requirement, None) and entry.covers_version(_profile(report, entry))
    }
    new: dict[str, list[Block]] = defaultdict(list)
    for key, case in cases.all.items():
        names = ((*name, device) for name in _names(key) for device in (None, key.device))
        if case.outcome.broke and covered.isdisjoint(names):
            entry = _entry(key, case, cases)
            covered.add((entry.requirement, entry.case, entry.device))
            new[key.requirement].append(Block.of(entry))
    return join(list(_with_new(pieces, new)))


def _profile(report: Report, entry: KnownFailure) -> Profile:
    component = find_requirement(entry.requirement).component
    names = next((v.packages for v in report.verdicts if v.component == component), ())
    packages = {name: report.environment.packages.get(name) for name in names}
    return Profile((), packages, (), {}, report.environment.python)


def _what_is_left(block: Block, cases: _Cases, report: Report) -> Iterator[Block]:
    entry = block.entry
    holds: dict[str, bool] = {
        device: may_fail
        for device, may_fail in cases.may_fail(entry.requirement, entry.case).items()
        if entry.device in (None, device) and entry.covers_version(_profile(report, entry))
    }
    if all(holds.values()):
        yield block
    elif entry.device is None:
        # An entry without a device was seen on the CPU, of which this run may say nothing.
        yield from (block.only_on(name) for name, does in ({"cpu": True} | holds).items() if does)


def _entry(key: CaseKey, case: CaseResult, cases: _Cases) -> KnownFailure:
    devices: set[Device] = {"cpu", *cases.may_fail(key.requirement, None)}
    twins = (cases.all.get(key._replace(device=device)) for device in devices)
    is_everywhere = all(twin and twin.outcome.broke for twin in twins)
    return KnownFailure(
        key.requirement,
        case.known_reason or f"To be explained: {_gist(case)}",
        None if key.case == "default" else key.case,
        None if is_everywhere else key.device,
        kind=case.known_kind,
    )


def _gist(case: CaseResult) -> str:
    lines = printable(case.message).strip().splitlines() or [case.outcome]
    # The frames of a traceback are indented, and the exception follows them.
    unindented = (each for each in lines[1:] if not each.startswith(" "))
    line = next(unindented, lines[0]) if lines[0].endswith("raised:") else lines[0]
    return line if len(line) <= _LONGEST_REASON else line[: _LONGEST_REASON - 3] + "..."


def _with_new(pieces: list[Piece], new: dict[str, list[Block]]) -> Iterator[Piece]:
    """Each after the other entries of its requirement, and under their spelling of the ID."""
    last = {piece.entry.requirement: piece for piece in pieces if isinstance(piece, Block)}
    for piece in pieces:
        yield piece
        if isinstance(piece, Block) and last[piece.entry.requirement] is piece:
            for block in new.get(piece.entry.requirement, ()):
                yield from ("\n", replace(block, name=piece.name))
    for requirement, blocks in new.items():
        for block in blocks if requirement not in last else ():
            yield from ("\n", block)
