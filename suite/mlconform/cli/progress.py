"""Show how far `mlconform run` has come."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from mlconform.core.outcome import CaseKey, Outcome
from mlconform.execution.runners import on_progress
from mlconform.report.terminal import printable

_MARKS = {
    Outcome.PASSED: ".",
    Outcome.FAILED: "F",
    Outcome.HUNG: "H",
    Outcome.CRASHED: "C",
    Outcome.ERROR: "E",
}


class ProgressDisplay:
    """A bar on a terminal, and one mark per case in a log. Both go to standard error."""

    def __init__(self, target: str) -> None:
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
        self._marked, self._stage = False, ""

    def __enter__(self) -> Self:
        on_progress.append(self._note)
        if self._interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        on_progress.remove(self._note)
        if self._interactive:
            self._bar.stop()
        elif self._marked:
            print(file=sys.stderr, flush=True)

    def _note(self, stage: str, detail: str) -> None:
        self._bar.update(self._task, description=printable(f"{stage}, {detail}"))
        if not self._interactive and stage != self._stage:
            print("\n" * self._marked + printable(stage), file=sys.stderr, flush=True)
            self._marked, self._stage = False, stage

    def begin(self, cases: int) -> None:
        self._bar.update(self._task, total=cases)

    def advance(self, key: CaseKey, outcome: Outcome) -> None:
        self._bar.update(self._task, advance=1, description=f"{key!s:<36}")
        if not self._interactive and (mark := _MARKS.get(outcome)):
            print(mark, end="", file=sys.stderr, flush=True)
            self._marked = True
