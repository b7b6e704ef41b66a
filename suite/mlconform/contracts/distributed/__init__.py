"""The distributed contract: what an adapter imports. `pytorch` has the probe for torch."""

from mlconform.checking import Arrays
from mlconform.contracts.distributed.job import AdamW, Job, Layout, Rows, Sgd
from mlconform.contracts.distributed.protocol import (
    Conventions,
    DistributedAdapter,
    Observer,
    Trained,
)

__all__ = [
    "AdamW",
    "Arrays",
    "Conventions",
    "DistributedAdapter",
    "Job",
    "Layout",
    "Observer",
    "Rows",
    "Sgd",
    "Trained",
]
