"""The sync pipeline contract: what an adapter imports."""

from mlconform.checking import Arrays
from mlconform.contracts.pipeline.protocol import Conventions, Pipeline, PipelineAdapter, Reader
from mlconform.contracts.pipeline.recipe import (
    Batch,
    Column,
    Filter,
    Gate,
    Map,
    RandomMap,
    Recipe,
    Row,
    Shard,
    Shuffle,
    Skip,
    Stage,
    Stream,
    Table,
)

__all__ = [
    "Arrays",
    "Batch",
    "Column",
    "Conventions",
    "Filter",
    "Gate",
    "Map",
    "Pipeline",
    "PipelineAdapter",
    "RandomMap",
    "Reader",
    "Recipe",
    "Row",
    "Shard",
    "Shuffle",
    "Skip",
    "Stage",
    "Stream",
    "Table",
]
