"""Several ranks train one model on different data, and keep out of each other's files."""

from mlconform.checking import NotApplicable
from mlconform.contracts.script.harness.audit import Audit, audited
from mlconform.contracts.script.harness.failures import failure
from mlconform.contracts.script.harness.traces import Trace
from mlconform.contracts.script.observer.events import Update, Write


def several(audit: Audit) -> list[Trace]:
    if len(audit.ranks) < 2:
        raise NotApplicable("It trains on one rank. Start it with torchrun --nproc-per-node=2.")
    return audit.ranks


def parallelism(trace: Trace) -> set[str]:
    return {each.parallelism for each in trace.training_passes} - {""}


def have_the_same_batches(one: Trace, other: Trace) -> bool:
    pairs = zip(one.windows, other.windows, strict=False)
    inputs = [
        (a.inputs, b.inputs) for a, b in pairs if a.inputs is not None and b.inputs is not None
    ]
    # Dummy data is the same in every batch.
    if len(set(inputs)) > 1 and all(a == b for a, b in inputs):
        return True
    # Each rank may augment the same rows in its own way. Their labels are still the same.
    ours, theirs = (
        [b for own in list(t.epochs.values())[:1] for b in own[0]] for t in (one, other)
    )
    batches = list(zip(ours, theirs, strict=False))
    labels = [set(a.tensors) & set(b.tensors) for a, b in batches]
    has_same_rows = all(a.rows is not None and a.rows == b.rows for a, b in batches)
    return has_same_rows and all(labels) and len(set(map(frozenset, labels))) > 2


def is_split_by_hand(first: Trace, second: Trace) -> bool:
    """Ranks with the same batches and other weights, and no wrapper, hold parts of one model."""
    differ = first.first.weights != second.first.weights
    return differ and not parallelism(first) and have_the_same_batches(first, second)


@audited("RUN-11")
def test_ranks_train_on_different_batches(audit: Audit) -> None:
    first, *others = several(audit)
    if parallelism(first) == {"tensor"} or is_split_by_hand(first, others[0]):
        raise NotApplicable("Its ranks split the model, and not the data.")
    # Where tensor parallelism is added, some ranks share a batch, but never all.
    if all(have_the_same_batches(first, other) for other in others):
        batches = [batch for own in first.epochs.values() for batch in own[0]]
        what = f"all {first.ranks} ranks train on the same batches, here and in each later update."
        change = "Use a DistributedSampler, or add the rank to the seed that draws the batches."
        raise failure([*batches, *first.training_passes][0].line, 1, first, what, change)


@audited("RUN-12")
def test_replicas_stay_identical(audit: Audit) -> None:
    first, *others = several(audit)
    is_sharded = parallelism(first) - {"replicated"} or any(u.is_sharded for u in first.of(Update))
    if is_sharded or is_split_by_hand(first, others[0]):
        raise NotApplicable("Each rank holds its own part of the weights.")
    for other in others:
        for ours, theirs in zip(first.of(Update), other.of(Update), strict=False):
            if ours.shapes != theirs.shapes:
                raise NotApplicable("Each rank updates its own part of the weights.")
            if ours.weights != theirs.weights:
                change = (
                    "Run the DistributedDataParallel wrapper and not its module, leave no_sync() "
                    "for the last micro-batch, and give all ranks the same rate."
                )
                raise failure(
                    theirs.line,
                    theirs.step,
                    other,
                    "its weights differ from those of rank 0.",
                    change,
                )


@audited("RUN-17")
def test_no_two_ranks_write_one_file(audit: Audit) -> None:
    writers: dict[str, Trace] = {}
    for trace in several(audit):
        # Renaming a whole file into place damages nothing.
        for write in (each for each in trace.of(Write) if not each.source):
            first = writers.setdefault(write.path, trace)
            if first is not trace and not write.path.endswith(".lock"):
                what = f"rank {first.rank} writes {audit.unbroken().named(write.path)} too."
                raise failure(
                    write.line,
                    write.step,
                    trace,
                    what,
                    "Write it on one rank, or put the rank in its name.",
                )
    if not writers:
        raise NotApplicable("It writes no file. Have it save, or raise --steps.")
