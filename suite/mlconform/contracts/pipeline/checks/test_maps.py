"""User code in the pipeline: its results and its random numbers."""

from collections.abc import Callable

import numpy as np

from mlconform.checking import Array, Violation, assert_identical, case, requirement
from mlconform.contracts.pipeline.harness.delivered_items import assert_fresh, draws_of
from mlconform.contracts.pipeline.harness.pipelines import Pipelines
from mlconform.contracts.pipeline.harness.sources import RANDOM, Numbered
from mlconform.contracts.pipeline.recipe import Batch, Column, Map, RandomMap, Row, Stage, Table

# Each would change in a detour through another dtype.
BYSTANDERS: dict[str, Array] = {
    "large": np.array(2**53 + 1, np.int64),
    "precise": np.array([0.1, -0.0], np.float64),
    "half": np.array([[0.5, 65504]], np.float16),
    "pixels": np.array([0, 255], np.uint8),
    "flag": np.array(True),
    # And this one in a copy that ignores strides.
    "transposed": np.arange(6, dtype=np.int32).reshape(2, 3).T,
}


def add_one(value: Array) -> Row:
    return (np.asarray(value + np.int64(1)),)


def triple(value: Array) -> Row:
    return (np.asarray(value * np.int64(3)),)


def difference_and_first(first: Array, second: Array) -> Row:
    return np.asarray(first - second), first


@requirement(
    "PIPE-02",
    case(
        "chain",
        stages=[Map((add_one, triple), ("b",)), Map((add_one,), ("b",))],
        expected=lambda a, b: (a, 3 * (b + 1) + 1),
    ),
    case(
        "columns",
        stages=[Map((difference_and_first,), ("b", "a"))],
        expected=lambda a, b: (b, b - a),
    ),
    case(
        "batches",
        needs=["batch"],
        stages=[Map((triple,), ("b",)), Batch(3)],
        expected=lambda a, b: (a, 3 * b),
    ),
    case(
        "workers",
        needs=["parallel"],
        stages=[Map((add_one, triple), ("b",), workers=2)],
        expected=lambda a, b: (a, 3 * (b + 1)),
    ),
)
def test_maps_the_named_columns(
    pipelines: Pipelines, stages: list[Stage], expected: Callable[[int, int], tuple[int, int]]
) -> None:
    def row(number: int, a: int, b: int) -> dict[str, Array]:
        numbers = {"row": number, "a": a, "b": b}
        return {name: np.array(value, np.int64) for name, value in numbers.items()} | BYSTANDERS

    columns = tuple(Column(name, v.dtype.name, v.shape) for name, v in row(0, 0, 0).items())
    rows = [tuple(map(np.array, row(n, 10 + n, 200 + 7 * n).values())) for n in range(6)]

    items = pipelines.epoch(Table(columns, rows), *stages)

    if not items:
        raise Violation("a map over 6 rows: got none")
    for item in items:
        for at, n in zip(np.ndindex(item.columns["row"].shape), item.rows, strict=True):
            got = {name: np.asarray(array[at]) for name, array in item.columns.items()}
            due = row(n, *expected(10 + n, 200 + 7 * n))
            for name, array in due.items():
                if (dtype := item.uncopied[name].dtype) != array.dtype:
                    raise Violation(f"{name} of row {n}: got {dtype}, expected {array.dtype}")
            assert_identical(got=got, expected=due, when=f"of row {n}")


def draws(pipelines: Pipelines, seed: int, workers: int, epochs: int) -> list[list[float]]:
    source = Numbered(96, (RANDOM,)).table()
    with pipelines.build(source, RandomMap("random", workers), seed=seed) as built:
        drawn = [draws_of(items) for items in built.epochs(epochs)]
    if not all(drawn):
        raise Violation("a random map over 96 rows: got an epoch with no rows")
    return drawn


@requirement("PIPE-33", case("epochs", workers=1), case("workers", needs=["parallel"], workers=2))
def test_random_streams_differ(pipelines: Pipelines, workers: int) -> None:
    first, *later = draws(pipelines, seed=1, workers=workers, epochs=3)
    assert_fresh(first, f"in one epoch on {workers} worker(s)")
    if workers == 1:
        pipelines.require_new_epochs()
    if not pipelines.replays:
        assert_fresh(sum(later, first), f"in three epochs on {workers} worker(s)")


@requirement(
    "PIPE-33", case("seed", workers=1), case("seed-workers", needs=["parallel"], workers=2)
)
def test_random_streams_follow_the_seed(pipelines: Pipelines, workers: int) -> None:
    # 0 is the seed that `if seed:` loses.
    first, other, again = (draws(pipelines, seed, workers, epochs=2) for seed in (0, 1000, 0))
    if first == other:
        raise Violation(
            "random numbers with the seeds 0 and 1000: got the same numbers, expected different "
            "ones"
        )
    assert_identical(
        got={"random": np.concatenate(again)},
        expected={"random": np.concatenate(first)},
        when=f"in a second run with seed 0 on {workers} worker(s)",
    )
