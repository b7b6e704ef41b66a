"""What happens to a gradient between its backward pass and its update.

A script may drop a bad batch now and then. So some faults count only if they are its habit.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from mlconform.checking import NotApplicable
from mlconform.contracts.script.harness.audit import Audit, audited
from mlconform.contracts.script.harness.failures import failure
from mlconform.contracts.script.harness.micro_batches import MicroBatch, thrown_away
from mlconform.contracts.script.harness.traces import Trace
from mlconform.contracts.script.observer.events import (
    Backward,
    Batch,
    Clipped,
    Event,
    Update,
    Zeroed,
)

_MEASURING_LIMIT = 1e6
"""A clip with such a limit is there for the norm that it returns."""
_SCALED_LIMIT = 50
"""A limit above this has been multiplied by the loss scale."""


def require_backward_passes(audit: Audit) -> None:
    if not any(event.changed for trace in audit.ranks for event in trace.of(Backward)):
        raise NotApplicable(
            "Its gradients do not come from backward(), so they cannot be followed."
        )


@audited("RUN-03")
def test_no_gradient_outlives_its_update(audit: Audit) -> None:
    require_backward_passes(audit)
    for trace in audit.ranks:
        # What has added to each gradient that has not been seen empty since its update.
        used: dict[int, list[Backward]] = {}
        for event in trace.events:
            if isinstance(event, Backward):
                used = {
                    n: [*own, event] if n in event.changed else own
                    for n, own in used.items()
                    if n in event.held
                }
            elif isinstance(event, Zeroed):
                used = {n: own for n, own in used.items() if n not in event.optimizers}
            elif isinstance(event, Update):
                if added := used.get(event.optimizer):
                    what = (
                        "this backward pass adds to the gradient of the update before, for the "
                        f"optimiser from {event.made_at}."
                    )
                    change = "Call that optimiser's zero_grad() after each of its steps."
                    raise failure(added[0].line, event.step, trace, what, change)
                used[event.optimizer] = []


def _lost(trace: Trace) -> Iterator[tuple[MicroBatch, Event]]:
    """But not one that is run again from another line, as in sharpness-aware minimisation."""
    last_site = {(each.inputs, each.step): each.site for each in trace.training_passes}
    for lost, event in thrown_away(trace):
        if all(last_site[each.inputs, each.step] == each.site for each in lost.passes[:1]):
            yield lost, event


def _before_an_epoch(trace: Trace) -> set[int]:
    """The zeroings from another line than the usual one, whose next batch begins an epoch."""
    usual = Counter(each.line for each in trace.of(Zeroed)).most_common(1)
    found, waiting = set[int](), set[int]()
    for event in trace.events:
        if isinstance(event, Zeroed) and event.line != usual[0][0]:
            waiting.add(id(event))
        elif isinstance(event, Batch) and event.loader in trace.epochs:
            found, waiting = found if event.position else found | waiting, set()
    return found


@audited("RUN-04")
def test_no_micro_batch_is_thrown_away(audit: Audit) -> None:
    require_backward_passes(audit)
    for trace in audit.ranks:
        lost = list(_lost(trace))
        before_an_epoch = _before_an_epoch(trace)
        is_habit = 2 * len({zeroed.step for _, zeroed in lost}) > max(trace.steps, 2)
        for each, zeroed in lost:
            what = (
                f"this throws away the gradient from {each.backward.line}, which no update has "
                "used."
            )
            if is_habit:
                change = (
                    "Call zero_grad() once per update, after step(), and not for each micro-batch."
                )
                raise failure(zeroed.line, zeroed.step + 1, trace, what, change)
            if zeroed.step and (each.is_from_an_earlier_epoch or id(zeroed) in before_an_epoch):
                change = (
                    "Make an update with an epoch's last micro-batches, or keep them for the next."
                )
                raise failure(zeroed.line, zeroed.step + 1, trace, what, change)


def _fault_of(
    clip: Clipped, is_fresh: set[int], later: Iterable[Event], trace: Trace
) -> str | None:
    touched = trace.optimizers.intersection(clip.optimizers)
    if clip.is_scaled and clip.limit <= _SCALED_LIMIT:
        return "the gradient is still multiplied by the loss scale."
    if not touched & is_fresh:
        return "the parameters that it is given have no new gradient."
    touched &= is_fresh
    for event in later:
        if isinstance(event, Update) and event.optimizer in touched:
            return None
        if isinstance(event, Zeroed) and touched.issubset(event.optimizers):
            return None
        if isinstance(event, Backward) and not (touched := touched.difference(event.changed)):
            return f"the gradient is not complete, since {event.line} adds to it before the update."
    return None


@audited("RUN-05")
def test_clipping_sees_the_whole_gradient(audit: Audit) -> None:
    if not any(c.limit < _MEASURING_LIMIT for trace in audit.ranks for c in trace.of(Clipped)):
        raise NotApplicable("It never calls clip_grad_norm_ or clip_grad_value_. Turn clipping on.")
    for trace in audit.ranks:
        calls: dict[str, list[tuple[Clipped, str | None]]] = defaultdict(list)
        is_fresh: set[int] = set()
        for at, event in enumerate(trace.events):
            if isinstance(event, Backward):
                is_fresh.update(event.changed)
            elif isinstance(event, Update):
                is_fresh.discard(event.optimizer)
            elif isinstance(event, Clipped) and event.limit < _MEASURING_LIMIT:
                calls[event.line].append(
                    (
                        event,
                        _fault_of(
                            event,
                            is_fresh,
                            (trace.events[n] for n in range(at, len(trace.events))),
                            trace,
                        ),
                    )
                )
        for own in calls.values():
            if 3 * len(faults := [(clip, fault) for clip, fault in own if fault]) > len(own):
                clip, fault = faults[0]
                change = (
                    "Clip a list of the parameters once: after the last backward() and any "
                    "unscale_(), and before step()."
                )
                raise failure(clip.line, clip.step + 1, trace, f"when this clips, {fault}", change)
