"""A job ends when one of its ranks does."""

from dataclasses import replace
from pathlib import Path

from mlconform.checking import Device, Violation, assert_identical, case, require, requirement
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.observer import Failure, FailureKind, Plan
from mlconform.contracts.distributed.harness.records import Run
from mlconform.contracts.distributed.harness.resuming import NEVER, history_of
from mlconform.contracts.distributed.job import Job, Layout


@requirement("DIST-13", case("stream", needs=["stream"]), seconds=3)
def test_ends_with_unequal_numbers_of_batches(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, stream=True, batches=2)
        uneven = distributed.job(layout, stream=True, train=problems.rows(len(job.train) + 1))
        ranks = distributed.start(uneven, plan=Plan(reads_weights=False), outlive=True).ranks
        ranks.require_an_end(", when one had a batch more than the others")
        if ranks.first_failed:
            distributed.train(job)
            return
        for rank in ranks.each:
            when = f"on rank {rank.number} at the end of an uneven stream, compared with rank 0"
            assert_identical(
                got=rank.value.weights, expected=ranks.each[0].value.weights, when=when
            )

    layouts = (each for each in distributed.outer_layouts if each != "tensor_parallel")
    distributed.on_each(layouts, check)


@requirement("DIST-13", case("evaluation", needs=["evaluate"]))
def test_ends_an_uneven_evaluation(distributed: Distributed, device: Device) -> None:
    job = distributed.job(distributed.outer_layouts[-1], batches=1)
    validation = problems.rows(job.batch_size * job.data_ranks + 1, seed=2)
    ranks = distributed.start(replace(job, validation=validation), outlive=True).ranks
    ranks.require_an_end(f", in the evaluation of {len(validation)} rows in batches of 2")
    if ranks.first_failed:
        distributed.train(job)


def require_the_failure(run: Run, failure: Failure) -> None:
    if len(run.batches(failure.rank)) < failure.update:
        run.ranks.values()
        require(False, f"rank {failure.rank} gets to update {failure.update}")


@requirement(
    "DIST-14",
    case("exception", kind="exception", ranks=3, victim=1),
    case("exception-on-rank-0", kind="exception", ranks=2, victim=0),
    case("kill", kind="kill", ranks=2, victim=1),
    seconds=2,
)
def test_ends_when_a_rank_fails(
    distributed: Distributed, device: Device, kind: FailureKind, ranks: int, victim: int
) -> None:
    def check(layout: Layout) -> None:
        # With saves, since a last save on the way out is a common place to hang.
        saves = {"save_every": 2} if distributed.has("checkpoint") else {}
        job = distributed.job(layout, ranks, batches=2, epochs=3, **saves)
        failure = Failure(kind, victim, update=4)
        run = distributed.start(job, plan=Plan(reads_weights=False, failure=failure), outlive=True)
        require_the_failure(run, failure)
        how = f"rank {victim} {'was killed' if kind == 'kill' else 'raised'} in update 4"
        run.ranks.require_an_end(f", after {how}")
        if content := [rank.number for rank in run.ranks.each if not rank.has_failed]:
            raise Violation(f"the ranks that ended as if all was well after {how}: got {content}")

    distributed.on_each(distributed.outer_layouts, check)


def terminated(distributed: Distributed, job: Job, folder: Path | None = None) -> Run:
    failure = Failure("sigterm", job.ranks - 1, 3, later_pause=4 * distributed.patience / job.steps)
    run = distributed.start(job, folder, Plan(failure=failure), outlive=True)
    require_the_failure(run, failure)
    how = f"SIGTERM to rank {failure.rank} in update {failure.update}"
    run.ranks.require_an_end(f", after {how}")
    if max(run.counts) >= job.steps:
        raise Violation(f"the updates of each rank, with {how}: got {run.counts}, the whole job")
    return run


@requirement("DIST-15", case("default"))
def test_ends_on_sigterm(distributed: Distributed, device: Device) -> None:
    job = distributed.job(distributed.outer_layouts[0], batches=4, epochs=8)
    terminated(distributed, job)


@requirement("DIST-15", case("save", needs=["save_on_signal"]), seconds=3)
def test_saves_on_sigterm(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        settings = {"save_every": NEVER, "save_on_signal": True, **problems.ADAMW}
        job = distributed.job(layout, batches=4, epochs=8, **settings)
        history = history_of(distributed)
        history.record(terminated(distributed, job, history.folder))
        history.resume(job, Plan(killed_after=3), saved=2, how=" after SIGTERM in update 3")

    distributed.on_each(distributed.outer_layouts, check)
