"""The faults to replay, and whether two reports show one of them."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from mlconform.core.outcome import PART_OF, Outcome
from mlconform.report.comparison import ChangeKind, compare
from mlconform.report.model import Report

ROWS = Path(__file__).with_name("rows.toml")
RESULTS = Path(__file__).with_name("results.json")


@dataclass(frozen=True, kw_only=True)
class Row:
    """rows.toml describes the fields."""

    report: str
    round: int
    fault: str
    target: str
    package: str
    bad: str
    fixed: str
    as_of: date
    base: Sequence[str]
    also: Sequence[str] = ()
    cases: Sequence[str]
    first_sight: bool
    note: str = ""

    @property
    def requirements(self) -> list[str]:
        return list(dict.fromkeys(case.split()[0] for case in self.cases))

    def is_described_by(self, requirement: str, case: str) -> bool:
        names = (case, case.partition(PART_OF)[0])
        return any(f"{requirement} {name}" in self.cases for name in names)


def read_rows() -> list[Row]:
    return [Row(**table) for table in tomllib.loads(ROWS.read_text(encoding="utf-8"))["row"]]


def catches(row: Row, bad: Report, fixed: Report) -> dict[str, str]:
    """The row's cases that fail on the bad release and pass on the fixed one, with messages."""
    mended = {
        (change.result.requirement, name)
        for change in compare([bad, fixed], [row.bad, row.fixed]).changes
        if change.kind is ChangeKind.FIXED
        for name in change.cases
    }
    return {
        f"{result.requirement} {case.name}": case.message.partition("\n")[0]
        for result in bad.results
        for case in result.cases
        if (result.requirement, case.name) in mended
        and row.is_described_by(result.requirement, case.name)
        # An exception is another fault, or the sign of an adapter that does not fit the release.
        and (case.is_wrong_result or case.outcome is Outcome.HUNG)
    }
