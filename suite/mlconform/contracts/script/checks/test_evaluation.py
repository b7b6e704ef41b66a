"""An evaluation or a save leaves training as it found it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from mlconform.checking import NotApplicable, case
from mlconform.contracts.script.harness.audit import Audit, audited
from mlconform.contracts.script.harness.failures import failure
from mlconform.contracts.script.harness.micro_batches import thrown_away
from mlconform.contracts.script.harness.traces import Trace, Window, among
from mlconform.contracts.script.observer.events import (
    Batch,
    Event,
    Model,
    Pass,
    RandomRestored,
    Seeded,
    Update,
    Write,
)


def evaluating(audit: Audit) -> list[Trace]:
    if not (traces := [trace for trace in audit.ranks if trace.evaluations]):
        steps = audit.unbroken().steps
        raise NotApplicable(
            f"It does not evaluate in {steps} updates. Have it do so, or raise --steps."
        )
    return traces


@audited("RUN-07")
def test_training_goes_on_in_its_modes(audit: Audit) -> None:
    judged = False
    for trace in evaluating(audit):
        layers = {each.model: each.layers for each in trace.of(Model)}
        earlier: dict[int, list[Pass]] = defaultdict(list)
        evaluations, evaluation = {each.number for each in trace.evaluations}, None
        measuring = {each.number for lost, _ in thrown_away(trace) for each in lost.passes}
        for now in (each for each in trace.of(Pass) if each.number not in measuring):
            if now.number in evaluations and earlier:
                evaluation = now
            elif now.number in trace.training and not evaluation:
                earlier[now.model].append(now)
            elif now.number in trace.training and evaluation and (own := earlier.get(now.model)):
                judged, first = True, own[0]
                # Freezing or unfreezing layers on the way is a choice.
                if now.modes in {each.modes for each in own} or now.trainable != first.trainable:
                    continue
                changes = list(zip(layers[now.model], first.modes, now.modes, strict=True))
                if woken := [name for name, was, has in changes if was < has]:
                    what = (
                        f"{woken[0]} was in evaluation mode at first, and is in training mode "
                        f"since the evaluation at {evaluation.line}."
                    )
                    change = "Set the same modes before the first update and after each evaluation."
                    raise failure(now.line, now.step + 1, trace, what, change)
                if "1" not in now.modes:
                    name = next(name for name, was, has in changes if was > has)
                    what = (
                        f"the model, with {name}, is still in evaluation mode after the "
                        f"evaluation at {evaluation.line}."
                    )
                    raise failure(
                        now.line,
                        now.step + 1,
                        trace,
                        what,
                        "Call model.train() after each evaluation.",
                    )
    if not judged:
        raise NotApplicable("It does not evaluate between two updates. Have it do so.")


@audited("RUN-08", case("dropout"))
def test_evaluation_has_no_dropout(audit: Audit) -> None:
    for trace in evaluating(audit):
        for each in (each for each in trace.evaluations if each.dropout):
            what = f"this evaluation runs with the dropout of {each.dropout}."
            change = "Call model.eval() first, and pass training=self.training to F.dropout."
            raise failure(each.line, each.step, trace, what, change)


@audited("RUN-08", case("statistics"))
def test_evaluation_changes_no_statistic(audit: Audit) -> None:
    for trace in evaluating(audit):
        for each in (each for each in trace.evaluations if each.moved_statistics):
            what = f"this evaluation changes the running statistics of {each.moved_statistics}."
            raise failure(
                each.line,
                each.step,
                trace,
                what,
                "Call model.eval() first. no_grad() is not enough.",
            )


def interruptions(trace: Trace) -> list[tuple[Window, Event]]:
    """The windows that begin with an evaluation or a save, each with the first sign of that."""
    evaluations, found = {each.number for each in trace.evaluations}, []
    for window in trace.windows[1:]:
        signs: list[Event] = [e for e in among(window.events, Pass) if e.number in evaluations]
        signs += [write for write in among(window.events, Write) if write.is_checkpoint]
        found += [(window, signs[0])] if signs and window.before else []
    return found


def interrupted(audit: Audit) -> list[Trace]:
    if not (traces := [trace for trace in audit.ranks if interruptions(trace)]):
        raise NotApplicable("It neither evaluates nor saves between two updates. Have it do so.")
    return traces


def _changes_between_updates(trace: Trace) -> Iterator[tuple[Window, set[str]]]:
    last: dict[int, Update] = {}
    for window in trace.windows:
        before = window.before
        if before and (done := last.get(before.optimizer)) and not done.swaps_weights:
            changed = {"weights"} if before.weights != done.weights else set()
            yield window, changed | ({"optimiser state"} if before.state != done.state else set())
        if window.update:
            last[window.update.optimizer] = window.update


@audited("RUN-18", case("state"))
def test_the_weights_and_the_optimizer_are_left_alone(audit: Audit) -> None:
    for trace in interrupted(audit):
        signs = {id(window): sign for window, sign in interruptions(trace)}
        changes = list(_changes_between_updates(trace))
        # A script may clamp or renormalise its weights after every update.
        usual = [names for window, names in changes if id(window) not in signs]
        for window, names in changes if usual else ():
            if unusual := sorted(names.difference(*usual)):
                sign = signs[id(window)]
                what = f"this changes the {' and the '.join(unusual)} that training goes on from."
                change = "Evaluate and save a copy, or put the exact values back afterwards."
                raise failure(sign.line, sign.step, trace, what, change)


def _trains_on_random_numbers(trace: Trace) -> bool:
    """And does not seed them anew for each step."""
    passes = trace.training_passes
    pairs = ((a, b) for a, b in itertools.pairwise(passes) if b.number == a.number + 1)
    draws = any(each.has_drawn for each in passes) or any(a.random != b.random for a, b in pairs)
    return draws and 2 * len({each.step for each in trace.of(Seeded)}) <= max(trace.steps, 2)


def _disturbance(window: Window, trace: Trace) -> Event | None:
    """What has moved the generator, and has not been undone when training goes on."""
    evaluations = {each.number for each in trace.evaluations}
    culprit: Event | None = None
    previous: Pass | None = None
    for event in window.events:
        if event is window.first_pass:
            return culprit
        if isinstance(event, Pass) and event.number in evaluations:
            drew_before = previous and previous.random_after != event.random
            # Dropout in an evaluation is left to RUN-08.
            if drew_before or (event.has_drawn and not event.dropout):
                culprit = culprit or event
            previous = event
        elif isinstance(event, Seeded):
            earlier = (each for each in trace.of(Seeded) if each.step < event.step)
            culprit, previous = event if event.seed in (e.seed for e in earlier) else None, None
        elif isinstance(event, RandomRestored):
            culprit = previous = None
        elif isinstance(event, Batch) and not event.position:
            previous = None  # Every loader draws one number as it starts, which harms no script.
    return None


@audited("RUN-18", case("random"))
def test_the_random_state_is_left_alone(audit: Audit) -> None:
    for trace in filter(_trains_on_random_numbers, interrupted(audit)):
        for window, _ in interruptions(trace):
            if culprit := _disturbance(window, trace):
                how = "resets" if isinstance(culprit, Seeded) else "draws from"
                what = f"this {how} torch's global generator, which the next update draws from too."
                change = "Use a generator of its own there, or put it in torch.random.fork_rng()."
                raise failure(culprit.line, culprit.step, trace, what, change)
