"""Gather the findings, from xdist's workers too, and end the run with a report."""

import dataclasses
import functools
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from mlconform.outcome import CaseKey, Finding, worst
from mlconform.plugin.findings import finding_in
from mlconform.plugin.rerun import rerun_command
from mlconform.plugin.state import PLAN, REPORT, SETTINGS
from mlconform.report.files import replace_file
from mlconform.report.judge import judge
from mlconform.report.model import ExitStatus, Problem, Report
from mlconform.report.plan import Plan
from mlconform.report.terminal import printable, render
from mlconform.report.views import VIEWS

_WORKER_PLAN = "mlconform_plan"
_ORDINARY_ENDS = (
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
)


class Results:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._findings: dict[CaseKey, Finding] = {}
        self._something_else_failed = False
        self._has_sent_plan = False

    # Before xdist sends the report on.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._pass_plan_on(report)
        if found := finding_in(report):
            key, finding = found
            self._findings[key] = worst([finding, self._findings.get(key, finding)])
        else:
            self._something_else_failed |= report.failed

    def _pass_plan_on(self, report: pytest.TestReport) -> None:
        """With a worker's first report, since nobody reads the last words of an interrupted one."""
        if sent := vars(report).pop(_WORKER_PLAN, None):
            self._config.stash[PLAN] = pickle.loads(sent)
        elif hasattr(self._config, "workeroutput") and not self._has_sent_plan:
            self._has_sent_plan = True
            if plan := self._config.stash.get(PLAN, None):
                setattr(report, _WORKER_PLAN, pickle.dumps(plan))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._something_else_failed |= report.failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if plan := getattr(node, "workeroutput", {}).get(_WORKER_PLAN):
            self._config.stash[PLAN] = pickle.loads(plan)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        plan = self._config.stash.get(PLAN, None)
        if plan is None:
            return
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_WORKER_PLAN] = pickle.dumps(plan)
            return
        ended_early = session.exitstatus not in _ORDINARY_ENDS
        report = plan if isinstance(plan, str) else self._report(plan, ended_early)
        self._config.stash[REPORT] = report
        status = ExitStatus.NO_ANSWER if isinstance(report, str) else report.exit_status
        session.exitstatus = max(status.value, int(self._something_else_failed))

    def _report(self, plan: Plan, ended_early: bool) -> Report:
        settings = self._config.stash[SETTINGS]
        report = judge(
            settings.name,
            plan,
            self._findings,
            known_failures=settings.known_failures,
            strict=settings.strict,
            rerun=functools.partial(rerun_command, settings),
        )
        if ended_early:
            report = _with_problem(report, "The run was interrupted.")
        return _written(report, settings.reports)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        report = self._config.stash.get(REPORT, None)
        if report is None:
            return
        terminalreporter.section("mlconform")
        if isinstance(report, str):
            terminalreporter.line(printable(report), red=True)
            return
        for text, colour in render(report, details=False):
            terminalreporter.line(text, **({colour: True} if colour else {}))


def _written(report: Report, files: Mapping[str, Path]) -> Report:
    for view, path in files.items():
        try:
            replace_file(path, VIEWS[view](report))
        except OSError as error:
            # Those already written must tell of the new exit status too.
            others = {name: file for name, file in files.items() if name != view}
            problem = f"Cannot write {path}: {error.strerror}."
            return _written(_with_problem(report, problem), others)
    return report


def _with_problem(report: Report, message: str) -> Report:
    problem = Problem(ExitStatus.NO_ANSWER, message)
    return dataclasses.replace(report, problems=(*report.problems, problem))
