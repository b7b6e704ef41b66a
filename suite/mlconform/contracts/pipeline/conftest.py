from collections.abc import Iterator

import pytest

from mlconform.contracts.pipeline.harness import Pipelines
from mlconform.contracts.pipeline.protocol import PipelineAdapter


@pytest.fixture
def pipelines(adapter: PipelineAdapter, time_limit: float) -> Iterator[Pipelines]:
    with Pipelines(adapter, time_limit) as harness:
        yield harness
