"""A prefetching data pipeline whose gates the training loop opens, with MindSpore's API."""

from mlconform_reference.pipeline import config
from mlconform_reference.pipeline.batching import BatchInfo
from mlconform_reference.pipeline.dataset import Dataset, GeneratorDataset
from mlconform_reference.pipeline.errors import GateTimeoutError, PipelineError
from mlconform_reference.pipeline.iterator import DatasetIterator
from mlconform_reference.pipeline.randomness import rng

__all__ = [
    "BatchInfo",
    "Dataset",
    "DatasetIterator",
    "GateTimeoutError",
    "GeneratorDataset",
    "PipelineError",
    "config",
    "rng",
]
