"""Saving an iterator's position, and going on from it."""

from mlconform.checking import NotApplicable, Violation, case, holds, requirement
from mlconform.contracts.pipeline.harness.delivered_items import assert_groups, groups_of
from mlconform.contracts.pipeline.harness.gated_pipeline import Gated
from mlconform.contracts.pipeline.harness.pipelines import Pipelines
from mlconform.contracts.pipeline.harness.probes import on_workers
from mlconform.contracts.pipeline.harness.restored_runs import (
    Resuming,
    SaveRefused,
    restores_streams,
    saved,
)
from mlconform.contracts.pipeline.harness.scenario_setups import Setup
from mlconform.contracts.pipeline.harness.sources import LONG, table
from mlconform.contracts.pipeline.oracles.row_order import Groups
from mlconform.contracts.pipeline.recipe import Batch, RandomMap, Shuffle, Stage

ROWS = 50


def assert_resumes(pipelines: Pipelines, stages: list[Stage], *attempts: list[int]) -> None:
    """Until the restored iterator ends. An attempt has the number of reads before each restore."""
    epochs = 3 if pipelines.has("epochs") else 1
    resuming = Resuming(pipelines, Setup(ROWS, stages=tuple(stages)), epochs)
    for points in attempts:
        resuming.assert_resumes(points)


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
    assert_resumes(pipelines, stages, [5], [0], [12])


@requirement("PIPE-31", case("shuffle-window", needs=["shuffle"]))
def test_resumes_across_a_shuffle_buffer(pipelines: Pipelines) -> None:
    # At the edge of a window, in a later one, and while the buffer drains.
    assert_resumes(pipelines, [Shuffle(16)], [16], [17], [ROWS - 16], [ROWS - 9])


@requirement("PIPE-31", case("long"))
def test_resumes_beyond_a_chunk(pipelines: Pipelines) -> None:
    batch = [Batch(10)] if pipelines.has("batch") else []
    setup = Setup(LONG, stages=(*shuffled_if_possible(pipelines), *batch))
    points = [rows // (10 if batch else 1) for rows in (1000, 1030)]
    Resuming(pipelines, setup, epochs=1).assert_resumes(points)


@requirement("PIPE-31", case("workers", needs=["parallel"]), seconds=2)
def test_resumes_with_workers(pipelines: Pipelines) -> None:
    assert_resumes(pipelines, [*shuffled_if_possible(pipelines), *on_workers(2)], [5, 5])


@requirement(
    "PIPE-31",
    case("twice", attempts=[[5, 12], [5, 5]]),
    case("epoch-end", attempts=[[ROWS - 1], [ROWS]]),
    case("later-epoch", needs=["epochs"], attempts=[[ROWS + 1], [ROWS + 6]]),
)
def test_resumes_anywhere(pipelines: Pipelines, attempts: list[list[int]]) -> None:
    assert_resumes(pipelines, shuffled_if_possible(pipelines), *attempts)


@requirement(
    "PIPE-31",
    case("after-end", batch=[]),
    case("after-end-batches", needs=["batch"], batch=[Batch(4)]),
)
def test_resumes_after_the_end(pipelines: Pipelines, batch: list[Stage]) -> None:
    for stages in dict.fromkeys([tuple(batch), (*shuffled_if_possible(pipelines), *batch)]):
        resuming = Resuming(pipelines, Setup(20, stages=stages), epochs=3)
        resuming.assert_resumes([resuming.lengths()[0] + 1])


@requirement("PIPE-31", case("random-map", needs=["random_map"]))
def test_resumes_its_random_numbers(pipelines: Pipelines) -> None:
    assert_resumes(pipelines, [RandomMap("random")], [5])


@requirement("PIPE-31", case("next-epochs"))
def test_later_epochs_follow_a_restore(pipelines: Pipelines) -> None:
    setup = Setup(20, stages=tuple(shuffled_if_possible(pipelines)))
    resuming = Resuming(pipelines, setup, epochs=3)
    for points in ([5], [26]):
        resuming.assert_resumes(points)


@requirement(
    "PIPE-31",
    case("stream", needs=["stream"], workers=1, attempts=[[5], [5, 12], [5, 5]]),
    case("stream-workers", needs=["stream", "parallel"], workers=2, attempts=[[3, 6]]),
    seconds=2,
)
def test_resumes_a_stream(pipelines: Pipelines, workers: int, attempts: list[list[int]]) -> None:
    if not restores_streams(pipelines):
        raise NotApplicable(
            "It never restores a stream: it refuses, or starts again at the first row. If it "
            "should keep a stream's position, declare `stream_state`."
        )
    batch = [Batch(4)] if workers > 1 and pipelines.has("batch") else []
    resuming = Resuming(pipelines, Setup(27, True, (*on_workers(workers), *batch)), epochs=2)
    for points in attempts:
        try:
            resuming.assert_resumes(points)
        except SaveRefused as error:
            if pipelines.has("stream_state"):
                raise
            raise NotApplicable(f"It refuses to save this stream. {error}") from None


@requirement("PIPE-31", case("going-on"))
def test_saving_does_not_disturb(pipelines: Pipelines) -> None:
    built = pipelines.build(table(ROWS))
    iteration = built.iterate()
    items = iteration.take(5)
    saved(pipelines, iteration)
    built.assert_epoch(items + iteration.epoch(), ROWS, when="of an iterator saved after 5 rows")


@requirement("PIPE-31", case("going-on-shuffled", needs=["shuffle"]))
def test_saving_does_not_change_later_epochs(pipelines: Pipelines) -> None:
    def two_epochs(saves: bool) -> Groups:
        with pipelines.build(table(20), Shuffle(8)) as built:
            iteration = built.iterate(2 if pipelines.has("epochs") else 1)
            items = iteration.take(5)
            if saves:
                saved(pipelines, iteration)
            iteration.epoch(into=items)
            return groups_of(
                (iteration if pipelines.has("epochs") else built.iterate()).epoch(items)
            )

    if (unsaved := two_epochs(saves=False)) != two_epochs(saves=False):
        raise NotApplicable("Two runs with the same seed differ, even without a save.")
    when = "of two epochs with a save after 5 rows, compared with a run that never saves"
    assert_groups(got=two_epochs(saves=True), expected=unsaved, when=when)


@requirement("PIPE-31", case("gate", needs=["sync"]))
def test_a_restored_gate_works(pipelines: Pipelines) -> None:
    first, second = (Gated(pipelines, 24, Batch(4), timeout=pipelines.patience) for _ in range(2))
    for _ in range(2):
        first.take(1)
        first.update()
    second.continue_from(first, pipelines.folder())
    second.train()


@requirement("PIPE-40")
def test_the_position_includes_the_epoch(pipelines: Pipelines) -> None:
    pipelines.require_new_epochs()
    resuming = Resuming(pipelines, Setup(20, stages=(Shuffle(),)), epochs=2)
    try:
        resuming.assert_same([26], catch_up=False)
    except Violation:
        if pipelines.has("epochs") or not holds(lambda: resuming.assert_same([26], catch_up=True)):
            raise NotApplicable("Its restore is wrong for another reason: see PIPE-31.") from None
        raise
