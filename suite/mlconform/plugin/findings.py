"""Turn the way in which a check ended into a finding, and show that to pytest."""

import dataclasses
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Self

import pytest

from mlconform.checking.signals import classify
from mlconform.outcome import CaseKey, Finding, Outcome, Trajectory
from mlconform.plugin.rerun import rerun_command
from mlconform.plugin.state import PLANNED_CASE, SETTINGS
from mlconform.report.model import CaseResult
from mlconform.report.plan import PlannedCase
from mlconform.report.terminal import describe_failure, printable
from mlconform.settings import Settings
from mlconform.spec import Level, find_requirement

_REPORT_ATTRIBUTE = "mlconform_finding"

RunElsewhere = Callable[[PlannedCase], tuple[Finding, str]]
"""Runs a case in another process, and gives its finding and what it printed."""


class _Concluded(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class StandIn(pytest.Item):
    """Takes the place of a check that does not run in this process, and sets up no fixture."""

    def __init__(self, *, original: pytest.Item, run: RunElsewhere | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.own_markers.extend(original.own_markers)
        self._original = original
        self._run = run

    @classmethod
    def replacing(cls, item: pytest.Item, run: RunElsewhere | None) -> Self:
        assert item.parent is not None
        return cls.from_parent(item.parent, name=item.name, original=item, run=run)

    def runtest(self) -> None:
        planned = self.stash[PLANNED_CASE]
        if planned.settled:
            raise _Concluded(planned.settled)
        assert self._run is not None
        finding, output = self._run(planned)
        self.add_report_section("call", "output", printable(output))
        if finding.outcome is not Outcome.PASSED:
            raise _Concluded(finding)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> str:
        return ""  # Replaced below. Rendering a traceback first would only cost time.

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.path, self._original.reportinfo()[1], self.name


def finding_in(report: pytest.TestReport) -> tuple[CaseKey, Finding] | None:
    if fields := getattr(report, _REPORT_ATTRIBUTE, None):
        requirement, case, device, outcome, message, parts, points = fields
        parts = tuple((name, Outcome(each), text) for name, each, text in parts)
        trajectory = Trajectory(points[0], *map(tuple, points[1:])) if points else None
        finding = Finding(Outcome(outcome), message, parts, trajectory)
        return CaseKey(requirement, case, device), finding
    return None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    planned = item.stash.get(PLANNED_CASE, None)
    if planned is None or (call.excinfo is None and call.when != "call"):
        return report
    finding = _finding(call)
    outcome, message = finding.outcome, _sendable(finding.message)
    parts = [[name, each.value, _sendable(text)] for name, each, text in finding.parts]
    points = finding.trajectory and dataclasses.astuple(finding.trajectory)
    setattr(report, _REPORT_ATTRIBUTE, [*planned.key, outcome.value, message, parts, points])
    if outcome.skipped:
        call.excinfo = None  # Nothing for --pdb to stop at.
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, printable(message))
    elif outcome is not Outcome.PASSED:
        _show_failure(report, planned, finding, item.config.stash[SETTINGS])
    return report


def _sendable(text: str) -> str:
    """Plain text in a list crosses xdist, which cannot send a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def _finding(call: pytest.CallInfo[None]) -> Finding:
    if call.excinfo is None:
        return Finding(Outcome.PASSED)
    error = call.excinfo.value
    if isinstance(error, _Concluded):
        return error.finding
    if isinstance(error, pytest.skip.Exception):
        return Finding(Outcome.NOT_RUN, f"Skipped: {error}")
    if isinstance(error, pytest.fail.Exception):
        advice = "If that is another plugin's time limit, raise it, or rely on --mlconform-timeout."
        return Finding(Outcome.ERROR, f"The check was stopped: {error}\n{advice}")
    return classify(error)


def _show_failure(
    report: pytest.TestReport, planned: PlannedCase, finding: Finding, settings: Settings
) -> None:
    key = planned.key
    cases = [
        CaseResult(part.key.case, each.outcome, _sendable(each.message), part.known_reason)
        for part, each in planned.split(finding)
        if each.outcome is not Outcome.PASSED and not each.outcome.skipped
    ]
    rerun = rerun_command(settings, key)
    lines = describe_failure(key.requirement, cases, rerun, name_cases=bool(finding.parts))
    report.longrepr = "\n".join(lines)
    known = all(case.known_reason for case in cases) and cases[0].known_reason
    report.outcome = "failed"
    tolerated = find_requirement(key.requirement).level is Level.SHOULD and not settings.strict
    if finding.outcome.broke and (known or tolerated):
        report.outcome = "skipped"
        report.wasxfail = printable(known or "a SHOULD, and the run is not strict")
