"""Hold every rank's weights, after every update, against those of one process."""

from collections.abc import Iterator, Sequence

import numpy as np

from mlconform.checking import Arrays, Trajectory, Violation, assert_close, label
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.problems import described
from mlconform.contracts.distributed.harness.records import Run, Update
from mlconform.contracts.distributed.job import Job
from mlconform.contracts.distributed.oracles.probe_model import loss_and_gradients
from mlconform.contracts.distributed.oracles.training import TOLERANCE, State
from mlconform.contracts.distributed.protocol import Conventions


def states_of(run: Run, start: State, conventions: Conventions) -> Iterator[State]:
    """After each update. The oracle takes the rows that the ranks took, however they were dealt."""
    state, copies = start, conventions.average_copies_first
    for update in run.updates:
        if any(own.overflowed for own in update):
            state = state.after_a_skip()
        else:
            state = state.after(run.job, run.rows_of(update), average_copies_first=copies)
        yield state


def assert_follows(run: Run, start: State, conventions: Conventions, how: str = "") -> list[State]:
    """Returns the oracle's states, with `start` first."""
    states = list(states_of(run, start, conventions))
    for state, update in zip(states, run.updates, strict=True):
        skip = ", whose gradient overflowed" * any(own.overflowed for own in update)
        for rank, own in enumerate(update):
            when = f"on rank {rank} after update {state.updates}{skip}{how}"
            try:
                _assert_update(run.job, own, state, when)
            except Violation as error:
                error.trajectory = _plot([each[rank] for each in run.updates], states)
                error.add_note(f"The job was {described(run.job)}.")
                raise
    return [start, *states]


def _assert_update(job: Job, update: Update, state: State, when: str) -> None:
    if update.weights:
        assert_close(got=update.weights, expected=state.weights, tolerance=TOLERANCE, when=when)
    if update.average and job.validation:
        rows = range(len(job.validation))
        loss, _ = loss_and_gradients(state.average, job.validation, rows)
        assert_close(
            got={**update.average.weights, "the loss": np.array(update.average.loss)},
            expected={**state.average, "the loss": np.array(loss)},
            tolerance=TOLERANCE,
            when=f"of the average {when}",
        )


def _plot(updates: Sequence[Update], states: Sequence[State]) -> Trajectory | None:
    """The element that is furthest off in the end."""
    seen: list[tuple[Arrays, State]] = [
        (update.weights, state)
        for update, state in zip(updates, states, strict=True)
        if update.weights
    ]
    if not seen or any(update.average for update in updates):
        return None
    got, last = seen[-1]
    gaps = {n: np.nan_to_num(abs(got[n] - due), nan=np.inf) for n, due in last.weights.items()}
    name = max(gaps, key=lambda each: gaps[each].max())
    index = tuple(map(int, np.unravel_index(gaps[name].argmax(), gaps[name].shape)))
    points = ((state.updates, got[name][index], state.weights[name][index]) for got, state in seen)
    return Trajectory.of(label(name, index, gaps[name]), points)


def assert_windows(run: Run, conventions: Conventions, after: int = 0) -> None:
    """The run made all of the job's updates from `after` on, each of the right micro-batches."""
    job = run.job
    is_carried = conventions.short_window == "carried"
    whole, rest = divmod(job.batches_per_epoch * (job.epochs if is_carried else 1), job.accumulate)
    due = [job.accumulate] * whole
    due = (due if is_carried else (due + [rest] * bool(rest)) * job.epochs)[after:]
    for rank in range(job.ranks):
        if (got := [len(update[rank].batches) for update in run.updates]) != due:
            raise Violation(
                f"the micro-batches of each update on rank {rank}, from update {after + 1}: "
                f"got {got}, expected {due}\nThe job was {described(job)}."
            )


def train_and_judge(
    distributed: Distributed, job: Job, plan: Plan | None = None
) -> tuple[Run, list[State]]:
    run = distributed.train(job, plan=plan or Plan())
    assert_windows(run, distributed.conventions)
    return run, assert_follows(run, State.initial(job.weights), distributed.conventions)
