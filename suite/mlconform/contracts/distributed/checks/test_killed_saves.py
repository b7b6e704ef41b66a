"""No save that was cut short, and no shard that is gone, passes for a checkpoint."""

import contextlib
from collections.abc import Sequence
from typing import TypeVar

from mlconform.checking import Device, Raised, Violation, case, require, requirement
from mlconform.contracts.distributed.harness import killed_saves, problems
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.killed_saves import Watch
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.resuming import StartedAnew, history_of
from mlconform.contracts.distributed.job import Job, Layout

_Value = TypeVar("_Value")

# The first save is after update 2, and the second after update 4.
_SHORT_RESUME = Plan(killed_after=2)


def saving_twice(distributed: Distributed, layout: Layout) -> Job:
    return distributed.job(layout, batches=2, epochs=4, save_every=2, **problems.ADAMW)


def some(distributed: Distributed, values: Sequence[_Value], most: int) -> Sequence[_Value]:
    """The last, and others at even distances."""
    return values if distributed.is_thorough else values[:: -max(1, -(-len(values) // most))]


@requirement("DIST-20", case("first-rank", victim=0), case("last-rank", victim=-1), seconds=6)
def test_survives_a_kill_during_a_save(
    distributed: Distributed, device: Device, victim: int
) -> None:
    def check(layout: Layout) -> None:
        job = saving_twice(distributed, layout)
        rank = victim % job.ranks
        watched = distributed.train(job, plan=Plan(save_watch=Watch(4), killed_after=5))
        changes = [f"as it went to {c.event} {c.path}" for c in watched.file_changes(rank)]
        later = some(distributed, list(enumerate(changes, 1))[1:], most=3)
        # Native code may write on a rank that seems to change nothing.
        for number, moment in [(0, "in its first write"), *later]:
            history = history_of(distributed)
            plan = Plan(save_watch=Watch(4, rank, number), killed_after=5)
            history.record(run := distributed.start(job, history.folder, plan))
            require(len(run.updates) >= 3, "the job gets to its second save")
            how = f", after rank {rank} was killed in the save of update 4, {moment}"
            try:
                history.resume(job, _SHORT_RESUME, saved=2, how=how)
            except Raised as error:
                raise Violation(f"the run that was to resume{how}, failed. {error}") from None

    distributed.on_each(distributed.outer_layouts, check)


@requirement("DIST-20", case("missing-shard"), seconds=4)
def test_loads_no_checkpoint_with_a_file_missing(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job, history = saving_twice(distributed, layout), history_of(distributed)
        history.begin(job, Plan(killed_after=5))
        files = killed_saves.sizes(history.folder)
        by_age = sorted(files, key=lambda path: files[path][1])
        newest = sorted(by_age[len(by_age) // 2 :], key=lambda path: (-files[path][0], path))
        for path in newest if distributed.is_thorough else newest[:3]:
            with history.undoing(), contextlib.suppress(Raised, StartedAnew):
                path.unlink()
                how = f", without {path.relative_to(history.folder)}"
                history.resume(job, _SHORT_RESUME, saved=2, how=how)

    distributed.on_each(distributed.outer_layouts[-1:], check)
