"""What the adapter declares, checked so that no declaration can excuse a fault."""

from typing import get_args

from mlconform.checking import ProtocolError, arrange, require_conventions, require_prerequisites
from mlconform.contracts.pipeline.protocol import (
    Conventions,
    NewIterator,
    PipelineAdapter,
    Shuffling,
    UnevenShards,
)
from mlconform.contracts.pipeline.recipe import Recipe

_MOST_READ_AHEAD = 1_000_000

# The checks of each capability see its effect through these others.
_PREREQUISITES = {
    "parallel": ("map",),
    "processes": ("parallel",),
    "sync": ("map", "batch"),
    "timeout": ("sync",),
}


def check_declarations(adapter: PipelineAdapter) -> None:
    require_prerequisites(adapter.capabilities, _PREREQUISITES)
    conventions = adapter.conventions
    choices = {
        "shuffle": get_args(Shuffling),
        "uneven_shards": get_args(UnevenShards),
        "new_iterator": get_args(NewIterator),
    }
    require_conventions(conventions, Conventions, choices)
    if (
        type(conventions.read_ahead) is not int
        or not 0 <= conventions.read_ahead <= _MOST_READ_AHEAD
    ):
        raise ProtocolError(
            f"`conventions.read_ahead` is {conventions.read_ahead!r}. "
            f"Give a number of rows up to {_MOST_READ_AHEAD}."
        )


def declared_lanes(adapter: PipelineAdapter, rows: int, recipe: Recipe) -> list[list[int]]:
    def lanes() -> list[list[int]]:
        return [[int(row) for row in lane] for lane in adapter.lanes(rows, recipe)]

    declared = arrange(lanes)
    each_row_once = sorted(row for lane in declared for row in lane) == list(range(rows))
    in_order = all(lane == sorted(lane) for lane in declared)
    if not each_row_once or not in_order or len(declared) > recipe.workers:
        raise ProtocolError(
            f"lanes() gave {len(declared)} lane(s) for {rows} rows and {recipe.workers} worker(s). "
            "Give at most one per worker, with each row in exactly one, in rising order."
        )
    return declared
