"""A scheduler drives the optimiser that updates, at the pace of its updates or its epochs."""

from collections import defaultdict

from mlconform.checking import NotApplicable, case
from mlconform.contracts.script.harness.audit import Audit, audited
from mlconform.contracts.script.harness.failures import failure
from mlconform.contracts.script.harness.traces import Trace
from mlconform.contracts.script.observer.events import SchedulerMade, SchedulerStep, Update


def scheduled(audit: Audit) -> list[Trace]:
    if not audit.ranks[0].of(SchedulerMade):
        raise NotApplicable("It makes no scheduler of torch.optim.lr_scheduler.")
    return audit.ranks


@audited("RUN-06", case("optimiser"))
def test_it_drives_the_optimizer_that_updates(audit: Audit) -> None:
    for trace in scheduled(audit):
        updates, steps = trace.of(Update), trace.of(SchedulerStep)
        for step in reversed(steps):
            later = [update for update in updates if update.step >= step.step]
            if any({u.optimizer, *u.inner}.intersection(step.optimizers) for u in later):
                continue
            for update in (u for u in later if set(u.rivals).intersection(step.optimizers)):
                what = (
                    f"this scheduler has another optimiser than the one from {update.made_at}, "
                    "which updates these parameters."
                )
                raise failure(
                    step.line,
                    update.step,
                    trace,
                    what,
                    "Make the scheduler anew with each optimiser.",
                )


@audited("RUN-06", case("never"))
def test_it_advances(audit: Audit) -> None:
    for trace in scheduled(audit):
        driven = {number for step in trace.of(SchedulerStep) for number in step.optimizers}
        made = [
            each
            for each in trace.of(SchedulerMade)
            if trace.optimizers.intersection(each.optimizers)
        ]
        driven.update(n for each in made if not each.must_advance for n in each.optimizers)
        for each in (each for each in made if driven.isdisjoint(each.optimizers)):
            epochs = max(map(len, trace.epochs.values()), default=0)
            if epochs < 2 and audit.unbroken().status is None:
                raise NotApplicable(
                    "Its scheduler has not advanced within an epoch. Raise --steps."
                )
            what = "this scheduler has never advanced."
            what += " If it starts later, raise --steps." * (audit.unbroken().status is None)
            raise failure(
                each.line,
                trace.steps,
                trace,
                what,
                "Call its step() after each update, or each epoch.",
            )


@audited("RUN-06", case("too-often"))
def test_it_advances_once_per_update(audit: Audit) -> None:
    for trace in scheduled(audit):
        steps: dict[tuple[int, int], list[SchedulerStep]] = defaultdict(list)
        for step in trace.of(SchedulerStep):
            # With an argument it is told its place. Before the first update it may catch up.
            if step.step and not step.has_argument:
                steps[step.scheduler, step.step].append(step)
        # Accelerate steps it once for each rank, as its schedules are counted in batches.
        twice = [own for own in steps.values() if len(own) not in (1, trace.ranks)]
        is_habit = 2 * len(twice) > len(steps)
        for own in twice:
            lines = sorted({step.line for step in own})
            if is_habit or len(lines) > 1:
                what = (
                    f"the scheduler advances {len(own)} times for this one update, from "
                    f"{' and '.join(lines)}."
                )
                change = (
                    "Call its step() in one place: beside the optimiser's, or at the end of an "
                    "epoch."
                )
                raise failure(own[-1].line, own[-1].step, trace, what, change)
