"""A job that is killed and started again goes on as if it had not been."""

from dataclasses import replace
from typing import Any

from mlconform.checking import (
    Device,
    NotApplicable,
    PartsFailed,
    Raised,
    Violation,
    case,
    classify,
    requirement,
)
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.records import Run
from mlconform.contracts.distributed.harness.resuming import NEVER, StartedAnew, history_of
from mlconform.contracts.distributed.harness.whole_runs import assert_windows
from mlconform.contracts.distributed.job import MESHES, Job, Layout


@requirement("DIST-16", case("twice"), seconds=6)
def test_resumes_twice(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, batches=2, epochs=3, save_every=2, **problems.ADAMW)
        history = history_of(distributed)
        history.begin(job, Plan(killed_after=3))
        history.resume(job, Plan(killed_after=3), saved=2)
        run, second = history.resume(job, Plan(), saved=4, how=", in the second resume")
        assert_windows(run, distributed.conventions, after=second)

    # The scenarios resume the other layouts once.
    distributed.on_each(distributed.outer_layouts, check)


@requirement("DIST-16", case("mesh"), seconds=10)
def test_resumes_on_a_mesh(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        job = distributed.job(layout, batches=2, epochs=2, save_every=2, **problems.ADAMW)
        history = history_of(distributed)
        history.begin(job, Plan(killed_after=3))
        history.resume(job, Plan(), saved=2)

    distributed.on_each((each for each in distributed.layouts if each in MESHES), check)


@requirement("DIST-16", case("loss-scale", needs=["loss_scaling"]), seconds=2)
def test_resumes_the_loss_scale(distributed: Distributed, device: Device) -> None:
    settings: dict[str, Any] = {"epochs": 4, "save_every": 2, "loss_scale": problems.LOSS_SCALE}
    job = distributed.job(distributed.outer_layouts[-1], batches=2, **settings)
    history = history_of(distributed)
    # A whole epoch overflows, so that saves are at its ends whether or not skips are counted.
    unbroken = history.begin(job, Plan(overflows=[1, 2], killed_after=6))
    run, start = history.resume(job, Plan(killed_after=2), saved=4)
    first, *_, later = unbroken.updates[: start + 1]
    if first[0].loss_gradients == later[0].loss_gradients:
        raise NotApplicable("Its loss scale is the same after two overflows.")
    for rank, own in enumerate(run.updates[0]):
        if own.loss_gradients != (due := later[rank].loss_gradients):
            raise Violation(
                f"the scaled gradient of the loss on rank {rank}, having resumed from update "
                f"{start}: got {own.loss_gradients[0]:g}, expected {due[0]:g}"
            )


@requirement("DIST-16", case("many-saves"))
def test_resumes_from_the_newest_of_many(distributed: Distributed, device: Device) -> None:
    # Old ones may be deleted on the way, and the number gains a digit.
    job = distributed.job(distributed.layouts[0], batches=1, epochs=13, save_every=1, rate=0.03)
    history = history_of(distributed)
    history.begin(job, Plan(killed_after=12))
    history.resume(job, Plan(), saved=11)


_FIELDS = {"rows": "rows", "draw": "random number"}


def repeatable_fields(first: Run, second: Run, batches: int) -> list[str]:
    """Those of a batch that the seed fixes."""
    pairs = list(zip(first.batches(0)[:batches], second.batches(0), strict=False))
    return [f for f in _FIELDS if all(getattr(one, f) == getattr(other, f) for one, other in pairs)]


def assert_same_batches(run: Run, unbroken: Run, start: int, field: str) -> None:
    pairs = zip(run.updates, unbroken.updates[start:], strict=False)
    for number, (update, due) in enumerate(pairs, start + 1):
        for rank, (own, expected) in enumerate(zip(update, due, strict=True)):
            got, want = (getattr(each.batches[0], field) for each in (own, expected))
            if got != want:
                raise Violation(
                    f"the {_FIELDS[field]} of rank {rank} in update {number}, having resumed from "
                    f"update {start}: got {got}, expected {want}\n"
                    f"The job was {problems.described(run.job)}."
                )


@requirement(
    "DIST-17",
    case("epoch-end", interval=5, resumes=1, stream=False),
    case("mid-epoch", interval=2, resumes=2, stream=False),
    case("later-epoch", interval=6, resumes=2, stream=False),
    case("stream", needs=["stream"], interval=2, resumes=2, stream=True),
    case("stream-later-epoch", needs=["stream"], interval=6, resumes=1, stream=True),
    seconds=2,
)
def test_resumes_the_data(
    distributed: Distributed, device: Device, interval: int, resumes: int, stream: bool
) -> None:
    layout = distributed.outer_layouts[-1 if interval == 2 and not stream else 0]
    job = distributed.job(layout, batches=5, epochs=2 + interval * resumes // 5, rate=0.03)
    seed = 3 if distributed.has("shuffle") and not stream else None
    job = replace(job, save_every=interval, stream=stream, shuffle_seed=seed, seed=3)
    unbroken = distributed.train(job, plan=Plan(reads_weights=False))
    history = history_of(distributed)
    first = history.begin(job, Plan(killed_after=interval + 1))
    if not (fields := repeatable_fields(first, unbroken, interval)):
        raise NotApplicable("Two runs with one seed differ, even without a resume.")
    # Each is a part of the case, so that other random numbers hide no repeated row.
    wrong: dict[str, Violation] = {}
    for count in range(1, resumes + 1):
        plan = Plan(killed_after=interval + 1) if count < resumes else Plan()
        run, start = history.resume(job, plan, saved=count * interval)
        for field in fields:
            try:
                assert_same_batches(run, unbroken, start, field)
            except Violation as error:
                wrong.setdefault(field, error)
        if "rows" in wrong:
            break
    if "rows" not in wrong:
        assert_windows(run, distributed.conventions, after=start)
    if wrong:
        raise PartsFailed({field: classify(error) for field, error in wrong.items()})


def assert_resumes_or_refuses(distributed: Distributed, before: Job, after: Job) -> None:
    # These rows divide among any number of ranks.
    before = replace(before, train=problems.rows(24), epochs=8, **problems.ADAMW)
    saved, history = before.batches_per_epoch, history_of(distributed)
    history.begin(replace(before, save_every=saved), Plan(killed_after=saved + 1))
    after = replace(before, layout=after.layout, ranks=after.ranks, save_every=NEVER)
    how = f" of {before.layout} on {before.ranks} rank(s)"
    try:
        history.resume(after, Plan(killed_after=3), saved=saved, how=how)
    except Raised:
        distributed.train(replace(after, epochs=1))


@requirement(
    "DIST-18", case("more-ranks", before=2, after=3), case("one-rank", before=2, after=1), seconds=5
)
def test_resumes_on_other_ranks(
    distributed: Distributed, device: Device, before: int, after: int
) -> None:
    def check(layout: Layout) -> None:
        jobs = distributed.job(layout, before), distributed.job(layout, after)
        assert_resumes_or_refuses(distributed, *jobs)

    layouts = distributed.plain_layouts if after > 1 else distributed.outer_layouts[-1:]
    distributed.on_each((each for each in layouts if each not in MESHES), check)


@requirement("DIST-18", case("layout"), seconds=5)
def test_resumes_in_another_layout(distributed: Distributed, device: Device) -> None:
    layouts = distributed.plain_layouts

    def check(layout: Layout) -> None:
        earlier = distributed.job(layouts[layouts.index(layout) - 1])
        assert_resumes_or_refuses(distributed, earlier, distributed.job(layout))

    distributed.on_each(layouts if len(layouts) > 1 else (), check)


@requirement("DIST-19", seconds=4)
def test_saves_its_own_step(distributed: Distributed, device: Device) -> None:
    def assert_resumes(job: Job, killed_after: int, quiet_seconds: float) -> None:
        history, how = history_of(distributed), ", which it saved in the background"
        history.begin(job, Plan(killed_after=killed_after, quiet_seconds=quiet_seconds))
        history.resume(job, Plan(killed_after=2), saved=4, how=how)

    def check(layout: Layout) -> None:
        settings = {"epochs": 3, "save_every": 4, "async_save": True, **problems.ADAMW}
        job = distributed.job(layout, batches=4, **settings)
        try:
            assert_resumes(job, 7, 0.5)
        except (Raised, StartedAnew):
            # The disk may be busy, or the framework may complete a save when it starts the next.
            assert_resumes(job, 11, distributed.patience)

    distributed.on_each(distributed.outer_layouts, check)
