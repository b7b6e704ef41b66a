"""Saving an iterator's position, and going on from it."""

import time

from mlconform.checking.declare import case, requirement
from mlconform.checking.signals import NotApplicable
from mlconform.contracts.pipeline.delivery import assert_groups, groups_of
from mlconform.contracts.pipeline.harness import Iteration, Pipelines
from mlconform.contracts.pipeline.oracle import Groups
from mlconform.contracts.pipeline.probes import on_workers
from mlconform.contracts.pipeline.recipe import Batch, Shuffle, Stage
from mlconform.contracts.pipeline.sources import table

ROWS = 50


def run(pipelines: Pipelines, stages: list[Stage], *legs: int) -> Groups:
    """Read each leg's number of times, then go on in a restored pipeline. An epoch ends in []."""
    epochs = 3 if pipelines.has("epochs") else 1

    def new() -> Iteration:
        return pipelines.build(table(ROWS), *stages).iterate(epochs)

    record: Groups = []
    iteration = new()
    for reads in legs:
        record += [item.rows if (item := iteration.read()) else [] for _ in range(reads)]
        time.sleep(0.03)  # So that the prefetch is ahead of what was delivered.
        folder = pipelines.folder()
        iteration.save(folder)
        iteration.close()
        iteration = new()
        iteration.load(folder)
    for _ in range(record.count([]), epochs):
        record += [*groups_of(iteration.epoch()), []]
    iteration.close()
    return record


def assert_resumes(pipelines: Pipelines, stages: list[Stage], *attempts: tuple[int, ...]) -> None:
    unbroken = run(pipelines, stages)
    if run(pipelines, stages) != unbroken:
        raise NotApplicable("Two unbroken runs differ, so there is none to compare with.")
    for legs in attempts:
        reads = " and after another ".join(map(str, legs))
        when = f"with a restore after {reads} reads, against an unbroken run"
        assert_groups(got=run(pipelines, stages, *legs), expected=unbroken, when=when)


def shuffled_if_possible(pipelines: Pipelines) -> list[Stage]:
    return [Shuffle(16)] if pipelines.has("shuffle") else []


@requirement(
    "PIPE-31",
    case("prefetch", stages=[]),
    case("batches", needs=["batch"], stages=[Batch(4)]),
    case("shuffle", needs=["shuffle"], stages=[Shuffle(16)]),
    case("whole-shuffle", needs=["shuffle"], stages=[Shuffle()]),
)
def test_resumes_mid_epoch(pipelines: Pipelines, stages: list[Stage]) -> None:
    assert_resumes(pipelines, stages, (5,), (0,), (12,))


@requirement("PIPE-31", case("workers", needs=["parallel"]))
def test_resumes_with_workers(pipelines: Pipelines) -> None:
    assert_resumes(pipelines, [*shuffled_if_possible(pipelines), *on_workers(2)], (5,))


@requirement(
    "PIPE-31",
    case("twice", attempts=[(5, 7), (5, 0)]),
    case("epoch-end", attempts=[(ROWS - 1,), (ROWS,)]),
    case("later-epoch", needs=["epochs"], attempts=[(ROWS + 1,), (ROWS + 6,)]),
)
def test_resumes_anywhere(pipelines: Pipelines, attempts: list[tuple[int, ...]]) -> None:
    assert_resumes(pipelines, shuffled_if_possible(pipelines), *attempts)
