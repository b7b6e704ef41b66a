"""The optimiser has the model's parameters, and they stay finite."""

from mlconform.checking import NotApplicable, case
from mlconform.contracts.script.harness.audit import Audit, audited
from mlconform.contracts.script.harness.failures import failure
from mlconform.contracts.script.observer.events import Backward, Update, Write

_LAST_LOSSES = 3


@audited("RUN-01", case("membership"))
def test_the_parameters_are_the_models(audit: Audit) -> None:
    change = "Make the optimiser after the model has its final layers, and from the one that runs."
    for trace in audit.ranks:
        for update in (each for each in trace.of(Update) if each.strays):
            what = (
                f"this optimiser holds parameters of the shapes {', '.join(update.strays)}, which "
                "belong to no module and get no gradient."
            )
            raise failure(update.made_at, update.step, trace, what, change)


@audited("RUN-01", case("update"))
def test_updates_change_the_weights(audit: Audit) -> None:
    for trace in audit.ranks:
        for optimizer in sorted(trace.optimizers):
            done = [
                (window.before, window.update)
                for window in trace.windows
                if window.before and window.update and window.update.optimizer == optimizer
            ]
            due = [(before, after) for before, after in done if not after.is_skipped]
            if any(before.weights != after.weights for before, after in due):
                continue
            # It may have its turn later, or still be in a warm-up.
            is_waiting = not any(any(after.rates) for _, after in due)
            is_only = len(trace.optimizers) == 1
            if len(due) < 2 or (is_waiting and (audit.unbroken().status is None or not is_only)):
                if is_only:
                    raise NotApplicable("It has had no update at a rate above 0. Raise --steps.")
                continue
            last = due[-1][1]
            if not last.has_gradient:
                why = (
                    "Its parameters have no gradient by then. Give it those of the model that "
                    "runs, and zero them only after the step."
                )
            else:
                why = (
                    f"Its rates are {last.rates}. Check them, and that the weights are not in "
                    "half precision."
                )
            what = (
                f"none of the {len(due)} updates of the optimiser from {last.made_at} has changed "
                "a weight."
            )
            raise failure(last.line, last.step, trace, what, why)


@audited("RUN-02")
def test_each_gradient_has_an_optimizer(audit: Audit) -> None:
    for trace in audit.ranks:
        updates = [each for each in trace.of(Update) if not each.is_skipped and any(each.rates)]
        if len(updates) < 2:
            raise NotApplicable("It has made fewer than two updates. Raise --steps.")
        # One that moves is updated in another way, as through a master copy.
        first, last = updates[0], updates[-1]
        if still := [n for n, digest in first.orphans.items() if last.orphans.get(n) == digest]:
            what = (
                f"{', '.join(still)} got a gradient, but no optimiser holds it and it never "
                "changes."
            )
            change = "Give it to an optimiser, or freeze it with requires_grad_(False)."
            raise failure(first.made_at, first.step, trace, what, change)


@audited("RUN-09")
def test_what_is_not_finite_is_not_kept(audit: Audit) -> None:
    run = audit.unbroken()
    change = "Raise an error when the loss is not finite, before the update."
    for trace in run.ranks:
        if broken := next((each for each in trace.of(Update) if not each.is_finite), None):
            # A script may go back to a checkpoint, and train on.
            bad = {each.step for each in trace.of(Update) if not each.is_finite}
            what = f"weights that have not been finite since update {broken.step}"
            for write in (w for w in trace.of(Write) if w.is_checkpoint and w.step in bad):
                what = f"it saves {what} to {run.named(write.path)}."
                raise failure(write.line, write.step, trace, what, change)
            if run.status == 0 and trace.steps in bad:
                raise failure(
                    broken.line, broken.step, trace, f"it ends in success with {what}.", change
                )
        losses = trace.of(Backward)[-_LAST_LOSSES:]
        if run.status == 0 and losses and not any(each.is_finite for each in losses):
            what = f"its last {len(losses)} losses are not finite, and it ends in success."
            raise failure(losses[-1].line, trace.steps, trace, what, change)
    if not all(trace.of(Update)[-1].is_finite for trace in run.ranks):
        raise NotApplicable(
            "Its weights are not finite, but it has not saved or ended. Raise --steps."
        )
