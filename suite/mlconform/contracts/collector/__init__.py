"""The collector contract: what an adapter imports."""

from mlconform.contracts.collector.protocol import (
    Best,
    Collector,
    CollectorAdapter,
    Config,
    Conventions,
    Corpus,
    Episode,
    Job,
    Monitor,
    Round,
    Stat,
    Table,
    Trajectory,
)

__all__ = [
    "Best",
    "Collector",
    "CollectorAdapter",
    "Config",
    "Conventions",
    "Corpus",
    "Episode",
    "Job",
    "Monitor",
    "Round",
    "Stat",
    "Table",
    "Trajectory",
]
