"""Several reports side by side, and what changed between two of one target."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from mlconform.core.outcome import MOST_FAILED_SCENARIOS, NO_FEATURES, PART_OF, FailureKind, Outcome
from mlconform.core.spec import Level, statement_of
from mlconform.report.model import Report, Result

_ABSENT = "-"
UNLABELLED = "unlabelled"
FINDING_KINDS = (*FailureKind, UNLABELLED)


class Cell(NamedTuple):
    text: str
    """An outcome, a verdict, or a dash where the report has neither."""
    detail: str = ""
    kinds: Sequence[FailureKind] = ()

    def __str__(self) -> str:
        return f"{self.text} ({', '.join(self.kinds)})" if self.kinds else self.text


@dataclass(frozen=True)
class Column:
    label: str
    target: str
    release: str
    """The framework's name and version, if it is not ours or the standard library."""
    findings: Counter[str]
    """The broken requirements of each kind. One with cases of two kinds counts for both."""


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


class ChangeKind(StrEnum):
    BROKEN = "Newly broken"
    FIXED = "Fixed"
    FIRST_FAILURE = "Broken, and without an answer before,"
    NO_ANSWER = "No longer answered"


@dataclass(frozen=True)
class Change:
    label: str
    kind: ChangeKind
    result: Result
    cases: Sequence[str]

    @property
    def is_regression(self) -> bool:
        return self.kind is ChangeKind.BROKEN and self.result.level is Level.MUST

    @property
    def title(self) -> str:
        where = f"{self.result.requirement} {self.result.level} on {self.result.device}"
        return f"{where} [{', '.join(self.cases)}]"

    def lines(self) -> list[str]:
        return [self.title, *(f"  {line}" for line in self.explanation)]

    @property
    def explanation(self) -> list[str]:
        """What the requirement says and, if it is broken now, how the first case fails."""
        cases = (c for c in self.result.cases if c.name in self.cases and c.outcome.broke)
        failure = next((case.message.partition("\n")[0] for case in cases), "")
        return list(filter(None, [statement_of(self.result.requirement), failure]))


@dataclass(frozen=True)
class Comparison:
    columns: Sequence[Column]
    verdicts: Sequence[Row]
    rows: Sequence[Row]
    changes: Sequence[Change]

    @property
    def labels(self) -> list[str]:
        return [column.label for column in self.columns]

    def changes_by_heading(self) -> Iterator[tuple[str, list[Change]]]:
        """For each report that has an earlier one of its target. MUSTs come first."""
        for number, column in enumerate(self.columns):
            own = [change for change in self.changes if change.label == column.label]
            own.sort(key=lambda change: change.result.level is not Level.MUST)
            for kind in ChangeKind:
                if changes := [change for change in own if change.kind is kind]:
                    yield f"{kind} in {column.label}", changes
            if not own and any(old.target == column.target for old in self.columns[:number]):
                yield f"Nothing changed in {column.label}", []

    def columns_with(self, component: str) -> list[int]:
        rows = [row for row in (*self.verdicts, *self.rows) if row.component == component]
        columns = range(len(self.columns))
        return [n for n in columns if any(row.cells[n].text != _ABSENT for row in rows)]


def compare(reports: Sequence[Report], names: Sequence[str]) -> Comparison:
    """`names` are those of their files. Reports of one target come in the order of their age."""
    labels = _labels(reports, names)
    changes = [
        change
        for n, (new, label) in enumerate(zip(reports, labels, strict=True))
        for change in _changes([old for old in reports[:n] if old.target == new.target], new, label)
    ]
    columns = list(map(_column, reports, labels))
    return Comparison(columns, list(_verdicts(reports)), list(_rows(reports)), changes)


def _framework(report: Report) -> tuple[str, str]:
    name, version = next(iter(report.environment.packages.items()), ("", None))
    return (name, version) if version and name != "mlconform" else ("", "")


def _column(report: Report, label: str) -> Column:
    findings = Counter[str]()
    for result in report.results:
        findings.update({c.known_kind or UNLABELLED for c in result.cases if c.outcome.broke})
    return Column(label, report.target, " ".join(_framework(report)).strip(), findings)


def _cell(result: Result | None) -> Cell:
    if result is None:
        return Cell(_ABSENT)
    kinds = sorted({case.known_kind for case in result.cases if case.known_kind})
    return Cell(result.outcome, result.message, kinds)


def _labels(reports: Sequence[Report], names: Sequence[str]) -> list[str]:
    labels = [f"{report.target} {_framework(report)[1]}".rstrip() for report in reports]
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
        yield Row(component, title, statement_of(requirement), list(map(_cell, results)))


def _changes(olds: Sequence[Report], new: Report, label: str) -> Iterator[Change]:
    for result in new.results:
        key = result.requirement, result.device
        earlier = [r for old in olds for r in old.results if (r.requirement, r.device) == key]
        kinds: dict[ChangeKind, list[str]] = {}
        for name in dict.fromkeys(case.name for r in (*earlier, result) for case in r.cases):
            if kind := _kind(_last_answer(earlier, name), _outcome(result, name)):
                kinds.setdefault(kind, []).append(name)
        yield from (Change(label, kind, result, names) for kind, names in kinds.items())


def _last_answer(results: Sequence[Result], name: str) -> Outcome | None:
    """A run without an answer must not hide a change between the runs around it."""
    # Where only some parts broke, the case did not break as a whole.
    outcomes = [Outcome.PASSED if _parts(r, name) else _outcome(r, name) for r in results]
    seen = list(filter(None, outcomes))
    answers = [each for each in seen if each not in (Outcome.NOT_RUN, Outcome.ERROR)]
    return next(reversed(answers or seen), None)


def _parts(result: Result, whole: str) -> dict[str, Outcome]:
    own = (case for case in result.cases if case.name.startswith(whole + PART_OF))
    return {case.name.partition(PART_OF)[2]: case.outcome for case in own}


def _features(part: str) -> set[str]:
    return set(part.split("+")) - {NO_FEATURES}


def _outcome(result: Result, name: str) -> Outcome | None:
    """A report names a part of a case only where some part did not pass."""
    outcomes = {case.name: case.outcome for case in result.cases}
    whole, _, part = name.partition(PART_OF)
    if name in outcomes or not part:
        return outcomes.get(name)
    if not (parts := _parts(result, whole)):
        return outcomes.get(whole)
    # A search leaves out each scenario that contains one which did not pass, and it may give up.
    for smaller, outcome in parts.items():
        if _features(smaller) <= _features(part):
            return outcome
    gave_up = sum(outcome.broke for outcome in parts.values()) >= MOST_FAILED_SCENARIOS
    return Outcome.NOT_RUN if gave_up else Outcome.PASSED


def _kind(before: Outcome | None, after: Outcome | None) -> ChangeKind | None:
    if before is None or after is None:
        return None
    if after.broke and not before.broke:
        was_tried = before in (Outcome.PASSED, Outcome.UNSUPPORTED)
        return ChangeKind.BROKEN if was_tried else ChangeKind.FIRST_FAILURE
    if before.broke and after is Outcome.PASSED:
        return ChangeKind.FIXED
    if (before.broke or before is Outcome.PASSED) and (after.skipped or after is Outcome.ERROR):
        return ChangeKind.NO_ANSWER
    return None
