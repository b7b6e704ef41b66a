"""Stop a job, start it again, and find out from which update it went on."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlconform.checking import NotApplicable, Violation
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.problems import described, restarted
from mlconform.contracts.distributed.harness.records import Run
from mlconform.contracts.distributed.harness.whole_runs import assert_follows, states_of
from mlconform.contracts.distributed.job import Job
from mlconform.contracts.distributed.oracles.training import TOLERANCE, State

NEVER = 10**6
"""For `save_every`, in a run that is only to resume."""


class StartedAnew(Violation):
    pass


@dataclass
class History:
    """One folder, and the oracle's state after each update that was made in it."""

    distributed: Distributed
    folder: Path
    states: list[State] = field(default_factory=list)

    def begin(self, job: Job, plan: Plan) -> Run:
        return self.record(self.distributed.train(job, self.folder, plan))

    def record(self, run: Run) -> Run:
        """Of the first run in the folder."""
        start = State.initial(run.job.weights)
        try:
            self.states = assert_follows(run, start, self.distributed.conventions)
        except Violation as error:
            raise NotApplicable(f"It is wrong without a resume too: {error}") from None
        return run

    def resume(self, job: Job, plan: Plan, *, saved: int, how: str = "") -> tuple[Run, int]:
        """The run, and the update that it went on from, which must be `saved` or a later one."""
        run = self.distributed.train(restarted(job), self.folder, plan)
        return run, self.judge(run, saved=saved, how=how)

    def judge(self, run: Run, *, saved: int, how: str = "") -> int:
        if not run.updates:
            raise Violation(
                f"the updates of the run that was to resume from update {saved}{how}: got 0, "
                f"expected more\nThe job was {described(run.job)}."
            )
        if self._gap(run, State.initial(run.job.weights)) <= TOLERANCE:
            raise StartedAnew(
                f"the update from which it resumed{how}: got none, since it started from its "
                f"initial weights, expected {saved}"
            )
        # The latest of equals, since a skipped update changes nothing.
        start = min(reversed(self.states), key=lambda state: self._gap(run, state))
        if start.updates < saved and self._gap(run, start) <= TOLERANCE:
            raise Violation(
                f"the update from which it resumed{how}: got {start.updates}, expected {saved}"
            )
        how = f", having resumed from update {start.updates}{how}"
        later = assert_follows(run, start, self.distributed.conventions, how)
        self.states[start.updates :] = later
        return start.updates

    def _gap(self, run: Run, start: State) -> float:
        """Between the weights after the run's first update, and those that `start` leads to."""
        due, got = next(states_of(run, start, self.distributed.conventions)), run.updates[0][0]
        gaps = [abs(each - due.weights[name]).mean() for name, each in (got.weights or {}).items()]
        return float(np.nan_to_num(np.mean(gaps), nan=np.inf))

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Put the folder back afterwards, in the same place, since a checkpoint may name it."""
        states, copy = list(self.states), self.distributed.folder() / "copy"
        shutil.copytree(self.folder, copy, symlinks=True)
        try:
            yield
        finally:
            self.states = states
            shutil.rmtree(self.folder)
            copy.rename(self.folder)


def history_of(distributed: Distributed) -> History:
    return History(distributed, distributed.folder())
