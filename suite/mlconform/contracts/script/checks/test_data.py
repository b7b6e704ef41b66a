"""The order of the data, and whether a seed decides it."""

import itertools

from mlconform.checking import NotApplicable, case
from mlconform.contracts.script.harness.audit import Audit, agree, audited
from mlconform.contracts.script.harness.failures import failure
from mlconform.contracts.script.observer.events import Batch, Seeded

_TELLING_BATCHES = 3
"""Shorter epochs, or the starts of longer ones, may be alike by chance."""


def _first_repeat(epochs: list[list[Batch]]) -> Batch | None:
    """Only if all repeat. A seed that each epoch sets leaves just the first one different."""
    later = epochs[1:] if len(epochs) > 2 else epochs
    pairs = (pair for a, b in itertools.pairwise(later) for pair in zip(a, b, strict=False))
    is_same = all(one.rows is not None and one.rows == other.rows for one, other in pairs)
    return later[1][0] if is_same else None


@audited("RUN-10", case("epochs"))
def test_each_epoch_has_a_new_order(audit: Audit) -> None:
    judged = False
    for trace in audit.ranks:
        for own in trace.epochs.values():
            if len(epochs := [each for each in own if len(each) >= _TELLING_BATCHES]) < 2:
                continue
            if (repeat := _first_repeat(epochs)) and repeat.is_shuffled:
                what = "this shuffled loader begins an epoch in the same order as the one before."
                change = "Call sampler.set_epoch(epoch) before each epoch, and seed only once."
                raise failure(repeat.line, repeat.step + 1, trace, what, change)
            # A sampler of the script's own shows that it shuffles only by doing so.
            judged |= not repeat and epochs[0][0].rows is not None
    if not judged:
        raise NotApplicable(
            "No shuffling DataLoader has reached a second epoch. Use fewer rows, or raise --steps."
        )


@audited("RUN-10", case("workers"))
def test_workers_repeat_no_batch(audit: Audit) -> None:
    epochs = [
        (t, e) for t in audit.ranks for own in t.epochs.values() for e in own if e[0].workers > 1
    ]
    if not epochs:
        raise NotApplicable("No DataLoader has several workers. Give it two.")
    for trace, epoch in epochs:
        workers, contents = (
            epoch[0].workers,
            [tuple(batch.tensors) for batch in epoch if batch.tensors],
        )
        rounds = [set(contents[at : at + workers]) for at in range(0, len(contents) - 1, workers)]
        # Dummy data is the same in every batch.
        if all(len(each) == 1 for each in rounds) and len(set(contents)) > 1:
            what = f"each of this loader's {workers} workers delivers the same batches."
            change = (
                "Split an iterable dataset by get_worker_info(), and seed its own generators for "
                "each worker."
            )
            raise failure(epoch[1].line, epoch[1].step + 1, trace, what, change)


@audited("RUN-13")
def test_a_seed_repeats_the_run(audit: Audit) -> None:
    unbroken = audit.unbroken()
    if not (seeds := [each for each in unbroken.ranks[0].of(Seeded) if not each.step]):
        raise NotApplicable("It sets no seed. Call torch.manual_seed().")
    other = audit.reseeded()
    if [each.seed for each in other.ranks[0].of(Seeded)][: len(seeds)] != [
        each.seed for each in seeds
    ]:
        raise NotApplicable("It draws another seed in each run. Give it a fixed one.")
    for trace, again in zip(unbroken.ranks, other.ranks, strict=False):
        for number, (one, two) in enumerate(zip(trace.windows, again.windows, strict=False)):
            if not (one.before and two.before and one.update and two.update):
                break
            line = one.first_pass.line if one.first_pass else one.update.line
            if not number and one.before.weights != two.before.weights:
                what, line = "start from other weights", seeds[0].line
            elif one.inputs != two.inputs:
                what = "train on other batches"
            elif one.update.weights == two.update.weights:
                continue
            elif agree(audit.repeated(), unbroken):
                what = "reach other weights, by a generator that it does not seed"
            else:
                raise NotApplicable(
                    "Its arithmetic differs between any two runs, as it may on a GPU."
                )
            change = (
                "Seed torch, NumPy, Python's random and each generator of its own, before it makes "
                "the model and the data. Sort any set that it iterates over."
            )
            raise failure(
                line, one.step, trace, f"with the seed {seeds[0].seed}, two runs {what}.", change
            )
