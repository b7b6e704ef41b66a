"""The EMA contract: what an adapter imports. For PyTorch, `.pytorch` does half of the work."""

from mlconform.checking import Arrays
from mlconform.contracts.ema.protocol import (
    Average,
    Conventions,
    EmaAdapter,
    Job,
    Model,
    Network,
    Schedule,
    Tensor,
    Trained,
    Wrapper,
)

__all__ = [
    "Arrays",
    "Average",
    "Conventions",
    "EmaAdapter",
    "Job",
    "Model",
    "Network",
    "Schedule",
    "Tensor",
    "Trained",
    "Wrapper",
]
