"""A run that is stopped after a save, or killed in one, goes on from a checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mlconform.checking import CheckEnded, NotApplicable, Violation, case
from mlconform.contracts.script.harness.audit import Audit, Resume, agree, audited, checkpoints_read
from mlconform.contracts.script.harness.failures import failure
from mlconform.contracts.script.harness.traces import Trace, Window, among
from mlconform.contracts.script.observer.events import Pass, SchedulerMade, Update, Write


class Resumed(NamedTuple):
    """One rank of a resumed run."""

    trace: Trace
    line: str
    """Where it read its checkpoint."""
    earlier: Trace
    start: int
    """The window of the earlier run with which it began."""

    def beside(self, other: Trace) -> Iterator[tuple[Window, Window]]:
        windows = other.windows[self.start :]
        if windows and (ours := self.trace.windows[0].first_pass):
            # Before its save, that run may have used gradients only to measure something.
            alike = (each for each in among(windows[0].events, Pass) if each.site == ours.site)
            windows[0] = replace(windows[0], first_pass=next(alike, windows[0].first_pass))
        return zip(self.trace.windows, windows, strict=False)

    def failure(self, window: Window, what: str, change: str) -> Violation:
        step = self.earlier.windows[self.start].step - 1
        return failure(
            self.line, window.step, self.trace, f"resumed after update {step}, {what}", change
        )


def _start(trace: Trace, earlier: Trace, saves: list[int]) -> int | None:
    """Skipped updates change no weight, so the last that fits and follows a save counts."""
    first = trace.first
    fits = [
        at for at, w in enumerate(earlier.windows) if w.before and w.before.weights == first.weights
    ]
    # After a kill, there is no next window to show the weights.
    fits += [
        at + 1
        for at, w in enumerate(earlier.windows[:-1])
        if w.update and w.update.weights == first.weights
    ]
    return max(fits, key=lambda at: (earlier.windows[at].step - 1 in saves, at), default=None)


def find_starts(audit: Audit, resume: Resume, line: str = "", how: str = "") -> list[Resumed]:
    first, second = resume
    reads, saved = list(checkpoints_read(first, second).values()), first.saves[-1]
    line = line or (reads[0].line if reads else first.ranks[0].of(Update)[0].made_at)
    if (problem := audit.why_it_failed(second)) or len(second.ranks) < len(first.ranks):
        change = "" if how else "Check --resume-args, and that it loads all that it saves."
        what = f"{how}the command that was to resume {problem or 'has lost a rank.'}"
        what += f"\n{second.exception if how else second.last_words}"
        raise failure(line, saved, first.ranks[0], what, change)
    found = []
    for trace, earlier in zip(second.ranks, first.ranks, strict=True):
        if not (start := _start(trace, earlier, first.saves)):
            got = (
                "weights that it had after no update" if start is None and reads else "new weights"
            )
            what = f"{how}the resumed run starts from {got}."
            change = "Save the state_dict() as it is, and load it on every rank with strict=True."
            if not reads:
                change = "It opens no file that it has saved. See that it heeds --resume-args."
            raise failure(line, saved, trace, what, "" if how else change)
        found.append(Resumed(trace, line, earlier, start))
    return found


def restored(audit: Audit) -> list[tuple[Resumed, Trace, Trace]]:
    """Each rank, the unbroken one, and whichever earlier one has its exact weights for longest."""
    try:
        ranks = find_starts(audit, resume := audit.resumed())
    except Violation:
        raise NotApplicable("It does not resume with the saved weights: see RUN-14.") from None
    is_repeatable = agree(resume.first, audit.unbroken())
    pairs = zip(ranks, audit.ranks, strict=True)
    return [(own, whole, whole if is_repeatable else own.earlier) for own, whole in pairs]


def is_repeatable(own: Resumed, whole: Trace, of_window: Callable[[Window], object]) -> bool:
    pairs = zip(own.earlier.windows[: own.start], whole.windows, strict=False)
    return all(of_window(one) == of_window(other) for one, other in pairs)


def first_updates(own: Resumed, other: Trace) -> Iterator[tuple[Window, Window]]:
    return (
        (got, due) for got, due in own.beside(other) if got.step == 1 and got.before and due.before
    )


@audited("RUN-14", case("weights"))
def test_restores_the_weights(audit: Audit) -> None:
    find_starts(audit, audit.resumed())
    for own, _, exact in restored(audit):
        for got, due in first_updates(own, exact):
            if got.before and due.before and got.before.weights != due.before.weights:
                what = (
                    f"the weights of the optimiser from {got.update and got.update.made_at} are "
                    "not the saved ones."
                )
                raise own.failure(due, what, "Save and load every model that it trains.")
        got, due = next(own.beside(exact))
        ours, theirs = got.first_pass, due.first_pass
        # DDP gives every rank the buffers of rank 0.
        if not (ours and theirs) or (own.trace.rank and ours.parallelism == "replicated"):
            continue
        if ours.statistics != theirs.statistics:
            what = "the running statistics are not the saved ones."
            raise own.failure(
                due, what, "Save the model's state_dict(), which has its buffers too."
            )


@audited("RUN-14", case("optimiser"))
def test_restores_the_optimizer(audit: Audit) -> None:
    for own, _, exact in restored(audit):
        for got, due in first_updates(own, exact):
            if got.before and due.before and got.before.state != due.before.state:
                what = (
                    f"the optimiser from {got.update and got.update.made_at} has another state "
                    "than it had then."
                )
                raise own.failure(
                    due, what, "Save its state_dict(), and load it after the optimiser is made."
                )


def rates(window: Window) -> list[float] | None:
    return window.update.rates if window.update else None


@audited("RUN-14", case("rate"))
def test_the_schedule_goes_on(audit: Audit) -> None:
    for own, whole, _ in restored(audit):
        if not is_repeatable(own, whole, rates):
            raise NotApplicable("Its rates differ between any two runs.")
        follows_the_loss = not all(each.must_advance for each in whole.of(SchedulerMade))
        for got, due in own.beside(whole):
            ours, theirs = rates(got), rates(due)
            if (
                ours
                and theirs
                and not all(abs(a - b) <= 1e-6 * abs(b) for a, b in zip(ours, theirs, strict=False))
            ):
                what = f"the rates are {ours[:3]}, where the unbroken run has {theirs[:3]}."
                raise own.failure(
                    due,
                    what,
                    "Save and load the scheduler and the count of steps, after the scheduler has "
                    "stepped.",
                )
            # From here on, a rate that follows the loss may differ for another reason.
            if (
                follows_the_loss
                and got.update
                and due.update
                and got.update.weights != due.update.weights
            ):
                break


def scale(window: Window) -> float | None:
    return window.update.scale if window.update else None


@audited("RUN-14", case("loss-scale"))
def test_restores_the_loss_scale(audit: Audit) -> None:
    for own, whole, _ in restored(audit):
        got, due = next(own.beside(whole))
        if scale(due) is None or not is_repeatable(own, whole, scale):
            raise NotApplicable("It has no loss scale, or one that differs between any two runs.")
        if scale(got) != scale(due):
            what = f"the loss scale is {scale(got)}, where the unbroken run has {scale(due)}."
            raise own.failure(
                due, what, "Save and load the GradScaler's state_dict(), after its update()."
            )


@audited("RUN-15", case("data"))
def test_the_data_goes_on(audit: Audit) -> None:
    for own, whole, _ in restored(audit):
        if own.trace.windows[0].inputs is None or not is_repeatable(own, whole, lambda w: w.inputs):
            raise NotApplicable("Its batches cannot be seen, or differ between any two runs.")
        seen = {window.inputs: window.step for window in reversed(whole.windows[: own.start])}
        for got, due in own.beside(whole):
            if got.update and due.update and got.inputs != due.inputs:
                batch = (
                    f"the batch of update {seen[got.inputs]} again"
                    if got.inputs in seen
                    else "another batch than the unbroken run"
                )
                change = (
                    "Save the epoch, the position in it, and the generators that choose the "
                    "batches."
                )
                raise own.failure(due, f"it trains on {batch}.", change)
            # Later inputs may come from the model itself, as in reinforcement learning.
            if (
                got.update
                and due.update
                and got.update.weights != due.update.weights
                and not whole.epochs
            ):
                break


@audited("RUN-15", case("random"))
def test_the_random_state_goes_on(audit: Audit) -> None:
    for own, whole, _ in restored(audit):
        got, due = next(own.beside(whole))
        ours, theirs = got.first_pass, due.first_pass
        if not (ours and theirs) or not theirs.has_drawn:
            raise NotApplicable("Its model draws no random number.")
        if not is_repeatable(own, whole, lambda w: w.first_pass and w.first_pass.random):
            raise NotApplicable("Its random numbers differ between any two runs.")
        if ours.random != theirs.random:
            change = (
                "Save torch.get_rng_state() of each rank, and set it after all else that draws, "
                "such as a loader's start."
            )
            raise own.failure(
                due, "the model draws other random numbers than in the unbroken run.", change
            )


def _has_the_state_of_its_weights(own: Resumed) -> bool:
    got = own.trace.first
    done = [
        w.update
        for w in own.earlier.windows[: own.start]
        if w.update and w.update.weights == got.weights
    ]
    due = [w.before for w in own.earlier.windows[own.start :][:1] if w.before]
    return got.state in [each.state for each in done] + [each.state for each in due]


@audited("RUN-16")
def test_survives_a_kill_in_a_save(audit: Audit) -> None:
    restores_state = all(_has_the_state_of_its_weights(own) for own, *_ in restored(audit))
    change = (
        "Write all of a checkpoint under another name, rename it with os.replace, and only then "
        "delete an old one."
    )
    for resume in audit.killed_in_a_save():
        (write,) = (each for each in resume.first.of(Write) if each.is_fatal)
        how = f"after a kill in this write of {resume.first.named(write.path)}, "
        try:
            ranks = find_starts(audit, resume, write.line, how)
        except CheckEnded as error:
            error.add_note(change)
            raise
        for own in ranks:
            if restores_state and not _has_the_state_of_its_weights(own):
                raise failure(
                    write.line,
                    write.step,
                    own.trace,
                    f"{how}the weights and the optimiser's state are from different saves.",
                    change,
                )
        if len({own.start for own in ranks}) > 1:
            raise failure(
                write.line,
                write.step,
                ranks[0].trace,
                f"{how}the ranks resume from different saves.",
                change,
            )
