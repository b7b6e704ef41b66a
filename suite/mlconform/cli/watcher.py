"""Follow the pytest run behind `mlconform run`: show its progress, and keep its report."""

import sys
from collections.abc import Sequence
from typing import Self

import pytest
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from mlconform.outcome import Outcome
from mlconform.plugin.findings import finding_in
from mlconform.plugin.state import REPORT
from mlconform.report.model import Report
from mlconform.report.terminal import printable

_MARKS = {
    Outcome.PASSED: ".",
    Outcome.FAILED: "F",
    Outcome.HUNG: "H",
    Outcome.CRASHED: "C",
    Outcome.ERROR: "E",
}


class Watcher:
    """A bar on a terminal, and one mark per case in a log. Both go to standard error."""

    def __init__(self, target: str) -> None:
        self.report: Report | str | None = None
        self.interrupted = False
        console = Console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._interactive = console.is_interactive
        self._task = self._bar.add_task(printable(f"Loading {target}"), total=None)
        self._marked = False

    def __enter__(self) -> Self:
        if self._interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._interactive:
            self._bar.stop()
        elif self._marked:
            print(file=sys.stderr, flush=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._bar.update(self._task, total=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._bar.update(self._task, total=len(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._bar.update(self._task, description=f"{nodeid.partition('[')[2][:-1]:<36}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := finding_in(report):
            self._bar.advance(self._task)
            if not self._interactive and (mark := _MARKS.get(found[1].outcome)):
                print(mark, end="", file=sys.stderr, flush=True)
                self._marked = True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest ends a run with a collection error through a subclass of this exception.
        self.interrupted = excinfo.type is KeyboardInterrupt

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        self.report = config.stash.get(REPORT, None)
