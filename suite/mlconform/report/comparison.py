"""Several reports side by side, and what changed between two of one target."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlconform.outcome import PART_OF, Outcome
from mlconform.report.model import Report, Result
from mlconform.spec import Level, statement_of

_ABSENT = "-"


class Cell(NamedTuple):
    text: str
    """An outcome, a verdict, or a dash where the report has neither."""
    detail: str = ""


@dataclass(frozen=True)
class Row:
    component: str
    title: str
    statement: str
    cells: Sequence[Cell]

    @property
    def is_notable(self) -> bool:
        quiet = {Outcome.PASSED, Outcome.UNSUPPORTED, Outcome.NOT_RUN, _ABSENT}
        return not quiet.issuperset(cell.text for cell in self.cells)


@dataclass(frozen=True)
class Change:
    label: str
    kind: str
    result: Result
    cases: Sequence[str]

    @property
    def is_regression(self) -> bool:
        return self.kind == "newly fails" and self.result.level is Level.MUST

    def __str__(self) -> str:
        where = f"{self.result.requirement} {self.result.level} on {self.result.device}"
        return f"{self.label} {self.kind} {where} [{', '.join(self.cases)}]"


@dataclass(frozen=True)
class Comparison:
    labels: Sequence[str]
    verdicts: Sequence[Row]
    rows: Sequence[Row]
    changes: Sequence[Change]

    def columns_with(self, component: str) -> list[int]:
        rows = [row for row in (*self.verdicts, *self.rows) if row.component == component]
        columns = range(len(self.labels))
        return [n for n in columns if any(row.cells[n].text != _ABSENT for row in rows)]


def compare(reports: Sequence[Report], names: Sequence[str]) -> Comparison:
    """`names` are those of their files. Reports of one target come in the order of their age."""
    labels = _labels(reports, names)
    changes = [
        change
        for target in dict.fromkeys(report.target for report in reports)
        for (old, _), (new, label) in itertools.pairwise(
            pair for pair in zip(reports, labels, strict=True) if pair[0].target == target
        )
        for change in _changes(old, new, label)
    ]
    return Comparison(labels, list(_verdicts(reports)), list(_rows(reports)), changes)


def _labels(reports: Sequence[Report], names: Sequence[str]) -> list[str]:
    versions = (next(iter(report.environment.packages.items()), ("", None)) for report in reports)
    labels = [
        f"{report.target} {version}" if version and package != "mlconform" else report.target
        for report, (package, version) in zip(reports, versions, strict=True)
    ]
    uses = Counter(labels)
    pairs = zip(labels, names, strict=True)
    return [label if uses[label] == 1 else f"{label} ({name})" for label, name in pairs]


def _verdicts(reports: Sequence[Report]) -> Iterator[Row]:
    columns = [{(v.component, v.device): Cell(v.verdict) for v in r.verdicts} for r in reports]
    for key in sorted({key for column in columns for key in column}):
        cells = [column.get(key, Cell(_ABSENT)) for column in columns]
        yield Row(key[0], " on ".join(key), "", cells)


def _rows(reports: Sequence[Report]) -> Iterator[Row]:
    columns = [
        {(r.component, r.requirement, r.device): r for r in each.results} for each in reports
    ]
    for key in sorted({key for column in columns for key in column}):
        component, requirement, device = key
        results = [column.get(key) for column in columns]
        level = next(filter(None, reversed(results))).level
        title = f"{requirement} {level}" + ("" if device == "cpu" else f" on {device}")
        cells = [Cell(each.outcome, each.message) if each else Cell(_ABSENT) for each in results]
        yield Row(component, title, statement_of(requirement), cells)


def _changes(old: Report, new: Report, label: str) -> Iterator[Change]:
    earlier = {(result.requirement, result.device): result for result in old.results}
    for result in new.results:
        if not (before := earlier.get((result.requirement, result.device))):
            continue
        kinds: dict[str, list[str]] = {}
        for name in dict.fromkeys(case.name for case in (*before.cases, *result.cases)):
            if kind := _kind(_outcome(before, name), _outcome(result, name)):
                kinds.setdefault(kind, []).append(name)
        yield from (Change(label, kind, result, names) for kind, names in kinds.items())


def _outcome(result: Result, name: str) -> Outcome | None:
    """A report names a part of a case only where some part did not pass."""
    outcomes = {case.name: case.outcome for case in result.cases}
    whole, _, part = name.partition(PART_OF)
    if name in outcomes or not part:
        return outcomes.get(name)
    has_parts = any(other.startswith(whole + PART_OF) for other in outcomes)
    return Outcome.PASSED if has_parts else outcomes.get(whole)


def _kind(before: Outcome | None, after: Outcome | None) -> str | None:
    if before is None or after is None:
        return None
    if after.broke and not before.broke:
        was_tried = before in (Outcome.PASSED, Outcome.UNSUPPORTED)
        return "newly fails" if was_tried else "had no answer, and now fails"
    if before.broke and after is Outcome.PASSED:
        return "newly passes"
    if (before.broke or before is Outcome.PASSED) and (after.skipped or after is Outcome.ERROR):
        return "no longer has an answer for"
    return None
