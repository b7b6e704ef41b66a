"""The features of a scenario, and the pipeline that they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mlconform.checking import Scenario
from mlconform.contracts.pipeline.harness.pipelines import Built, Pipelines
from mlconform.contracts.pipeline.harness.probes import count_in, is_kept
from mlconform.contracts.pipeline.harness.sources import MARK, RANDOM, Numbered
from mlconform.contracts.pipeline.recipe import Batch, Filter, Map, RandomMap, Shard, Shuffle, Stage

CONFLICTS = [("stream", other) for other in ("shard", "shuffle", "whole-shuffle")]


Features = list[str | Sequence[str]]

_STAGES = {
    "shard": ["shard"],
    "shuffle": ["shuffle", "whole-shuffle"],
    "random_map": ["random-map"],
    "filter": ["filter"],
}


def all_features(pipelines: Pipelines, streams: bool) -> Features:
    maps, workers = pipelines.given("map", "map"), pipelines.given("parallel", "workers")
    return [
        ["stream"] if streams else [],
        # Worker processes are slow to start. As an alternative, they are in fewer scenarios.
        *([maps + workers] if pipelines.has("processes") else [maps, workers]),
        *(pipelines.given(capability, *names) for capability, names in _STAGES.items()),
        pipelines.given("batch", "batch", "drop-remainder"),
        ["exact-size", "tiny"],
    ]


def single_stages(pipelines: Pipelines, streams: bool) -> Features:
    """A stage directly on the source may take a fast path, which no fuller scenario reaches."""
    stages = [name for each, names in _STAGES.items() for name in pipelines.given(each, *names)]
    return [
        ["stream"] if streams else [],
        pipelines.given("map", "map") + stages,
        pipelines.given("batch", "batch"),
    ]


@dataclass(frozen=True)
class Setup:
    rows: int
    streamed: bool = False
    stages: tuple[Stage, ...] = ()
    shards: int | None = None

    @classmethod
    def of(cls, pipelines: Pipelines, scenario: Scenario) -> Self:
        workers = 2 if "workers" in scenario else 1
        stages: list[Stage] = []
        if "shuffle" in scenario or "whole-shuffle" in scenario:
            stages.append(Shuffle(8 if "shuffle" in scenario else None))
        if "random-map" in scenario:
            stages.append(RandomMap(RANDOM.name, workers))
        if "map" in scenario or (workers > 1 and "random-map" not in scenario):
            stages.append(Map((count_in,), ("row", "mark"), workers))
        if "filter" in scenario:
            before_the_maps = int(bool(stages) and isinstance(stages[0], Shuffle))
            place = scenario.pick("filter", [len(stages), before_the_maps])
            stages.insert(place, Filter(is_kept, ("row",)))
        if "batch" in scenario or "drop-remainder" in scenario:
            stages.append(Batch(4, "drop-remainder" in scenario))
        shards = None
        if "shard" in scenario:
            shards = scenario.pick("shards", [2, 3]) if workers == 1 else 2
        # 48 rows divide evenly into shards, workers, batches and shuffle buffers, all at once.
        sizes = [48] if "exact-size" in scenario else [1, 3] if "tiny" in scenario else [43, 41, 53]
        rows = scenario.pick("rows", sizes)
        if pipelines.conventions.uneven_shards != "padded":
            rows = max(rows, shards or 1)  # An empty shard may be refused, like any empty source.
        return cls(rows, "stream" in scenario, tuple(stages), shards)

    def build(self, pipelines: Pipelines, rank: int) -> Built:
        source = Numbered(self.rows, (MARK, RANDOM)).source(self.streamed)
        shard = [Shard(self.shards, rank)] if self.shards else []
        return pipelines.build(source, *shard, *self.stages)

    def __str__(self) -> str:
        def named(stage: Stage) -> str:
            if isinstance(stage, Map | RandomMap):
                return f"{type(stage).__name__}(workers={stage.workers})"
            return (
                "Filter (without the rows 1, 4, 7... and 10 to 29)"
                if isinstance(stage, Filter)
                else repr(stage)
            )

        source = f"a {'stream' if self.streamed else 'table'} of {self.rows} row(s)"
        shards = [f"{self.shards} shards"] if self.shards else []
        return ", then ".join([source, *shards, *map(named, self.stages)])
