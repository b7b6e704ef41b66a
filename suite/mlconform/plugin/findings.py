"""Turn the way in which a check ended into a finding, and show that to pytest."""

import shlex
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Self

import pytest

from mlconform.checking.signals import classify
from mlconform.outcome import CaseKey, Finding, Outcome
from mlconform.plugin.state import PLANNED_CASE, SETTINGS
from mlconform.report.model import CaseResult
from mlconform.report.plan import PlannedCase
from mlconform.report.terminal import describe_failure, printable
from mlconform.settings import DEFAULT_TIMEOUT, Settings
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


def rerun_command(settings: Settings, key: CaseKey) -> str:
    words = ["mlconform", "run", settings.target, "--requirement", key.requirement]
    if key.device != "cpu":
        words += ["--device", key.device]
    if settings.thorough:
        words.append("--thorough")
    if settings.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{settings.timeout:g}"]
    return shlex.join(words)


def finding_in(report: pytest.TestReport) -> tuple[CaseKey, Finding] | None:
    if fields := getattr(report, _REPORT_ATTRIBUTE, None):
        requirement, case, device, outcome, message = fields
        return CaseKey(requirement, case, device), Finding(Outcome(outcome), message)
    return None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    planned = item.stash.get(PLANNED_CASE, None)
    if planned is None or (call.excinfo is None and call.when != "call"):
        return report
    outcome, message = _finding(call)
    # Plain text in a list crosses xdist, which cannot send a lone surrogate.
    message = message.encode(errors="backslashreplace").decode()
    setattr(report, _REPORT_ATTRIBUTE, [*planned.key, outcome.value, message])
    if outcome.skipped:
        call.excinfo = None  # Nothing for --pdb to stop at.
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, printable(message))
    elif outcome is not Outcome.PASSED:
        _show_failure(report, planned, Finding(outcome, message), item.config.stash[SETTINGS])
    return report


def _finding(call: pytest.CallInfo[None]) -> Finding:
    if call.excinfo is None:
        return Finding(Outcome.PASSED)
    error = call.excinfo.value
    if isinstance(error, _Concluded):
        return error.finding
    if isinstance(error, pytest.skip.Exception):
        return Finding(Outcome.NOT_RUN, f"Skipped: {error}")
    return classify(error)


def _show_failure(
    report: pytest.TestReport, planned: PlannedCase, finding: Finding, settings: Settings
) -> None:
    key = planned.key
    case = CaseResult(key.case, finding.outcome, finding.message, planned.known_reason)
    rerun = rerun_command(settings, key)
    report.longrepr = "\n".join(describe_failure(key.requirement, [case], rerun, name_cases=False))
    report.outcome = "failed"
    tolerated = find_requirement(key.requirement).level is Level.SHOULD and not settings.strict
    if finding.outcome.broke and (planned.known_reason or tolerated):
        report.outcome = "skipped"
        report.wasxfail = printable(planned.known_reason or "a SHOULD, and the run is not strict")
