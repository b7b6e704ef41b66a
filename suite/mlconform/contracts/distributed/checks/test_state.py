"""State that is put together, averaged, read or held."""

from dataclasses import replace

from mlconform.checking import (
    Device,
    NotApplicable,
    Violation,
    assert_close,
    assert_identical,
    case,
    require,
    requirement,
)
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.resuming import history_of
from mlconform.contracts.distributed.harness.whole_runs import train_and_judge
from mlconform.contracts.distributed.job import TIED, Job, Layout
from mlconform.contracts.distributed.oracles.training import TOLERANCE

_MOST_HELD = 0.375
"""On four ranks, as a share of what one rank holds. Whole weights alone would make it 0.44."""


@requirement("DIST-21", seconds=3)
def test_consolidates_the_weights(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, batches=2, consolidate=True)
        trained = distributed.train(job, plan=Plan(reads_weights=False)).ranks.each[0].value
        require(trained.consolidated is not None, "rank 0 returns Trained.consolidated")
        # A format may hold a tied tensor once, under either of its names.
        absent = [name for name in TIED if name not in trained.consolidated][:1]
        due = {name: each for name, each in trained.weights.items() if name not in absent}
        assert_identical(got=trained.consolidated, expected=due, when="in the consolidated weights")
        if others := sorted(trained.consolidated.keys() - due.keys()):
            raise Violation(f"the consolidated weights: got {others}, which the model lacks")

    distributed.on_each(distributed.plain_layouts, check)


def averaging(distributed: Distributed, layout: Layout) -> Job:
    validation = problems.rows(3, seed=2)
    return distributed.job(layout, batches=2, epochs=2, average=0.6, validation=validation)


@requirement("DIST-22", case("swap"), seconds=3)
def test_averages(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        run, _ = train_and_judge(distributed, averaging(distributed, layout))
        require(all(own.average for own in run.updates[1]), "ranks call observer.averaged()")

    distributed.on_each(distributed.plain_layouts, check)


@requirement("DIST-22", case("resume", needs=["checkpoint"]), seconds=3)
def test_resumes_the_average(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job = replace(averaging(distributed, layout), save_every=2)
        history = history_of(distributed)
        history.begin(job, Plan(killed_after=3))
        run, _ = history.resume(job, Plan(), saved=2)
        require(all(own.average for own in run.updates[-1]), "ranks call observer.averaged()")

    distributed.on_each(distributed.outer_layouts, check)


@requirement(
    "DIST-23",
    case("default", overflows=[]),
    case("before-the-first-step", needs=["checkpoint", "loss_scaling"], overflows=[1]),
    seconds=3,
)
def test_reading_and_saving_change_nothing(
    distributed: Distributed, device: Device, overflows: list[int]
) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, batches=1, epochs=3, **problems.ADAMW)
        job = replace(job, loss_scale=problems.LOSS_SCALE if overflows else None)
        alone = distributed.train(job, plan=Plan(reads_weights=False, overflows=overflows))
        saves = distributed.has("checkpoint")
        job = replace(job, save_every=1 if saves else None)
        watched = distributed.train(job, plan=Plan(overflows=overflows))
        how = f"when its state was read{' and saved' * saves} after each update"
        for one, other in zip(watched.ranks.each, alone.ranks.each, strict=True):
            when = f"on rank {one.number} in the end, {how}"
            got, due = one.value.weights, other.value.weights
            assert_close(got=got, expected=due, tolerance=TOLERANCE / 10, when=when)
            batches, due_batches = watched.batches(one.number), alone.batches(one.number)
            # Unless the seed has no say over the draws.
            if batches[0] == due_batches[0] and batches != due_batches:
                raise Violation(
                    f"the batches of rank {one.number}, {how}: got {batches}, "
                    f"expected {due_batches}"
                )

    distributed.on_each(distributed.outer_layouts[: 1 if overflows else None], check)


@requirement("DIST-24", seconds=3)
def test_holds_its_share(distributed: Distributed, device: Device) -> None:
    if "fully_sharded" not in distributed.layouts:
        raise NotApplicable("It shards fully only on GPUs.")

    def held(ranks: int, hidden: int) -> list[int]:
        weights = problems.weights(hidden=hidden)
        job = distributed.job("fully_sharded", ranks, batches=2, weights=weights, **problems.ADAMW)
        run = distributed.train(job, plan=Plan(reads_weights=False, measures_memory=True))
        return [own.held_bytes for own in run.updates[-1]]

    # What it holds for a tiny model is taken off, since buckets of a fixed size are no copies.
    (fixed,), large = held(1, problems.HIDDEN), 4096 * problems.HIDDEN
    whole = held(1, large)[0] - fixed
    weight_bytes = sum(each.nbytes for each in problems.weights(hidden=large).values())
    require(whole > 2 * weight_bytes, "held_bytes() counts the weights and AdamW's state")
    for rank, size in enumerate(held(4, large)):
        if (share := (size - fixed) / whole) > _MOST_HELD:
            raise Violation(
                f"the share of one process's {whole / 1e6:.1f} MB that rank {rank} of 4 holds "
                f"after an update: got {share:.2f}, expected about 0.25"
            )
