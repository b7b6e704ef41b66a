from collections.abc import Iterator

import pytest

from mlconform.contracts.collector.harness import Collectors
from mlconform.contracts.collector.protocol import CollectorAdapter


@pytest.fixture
def collectors(adapter: CollectorAdapter, time_limit: float) -> Iterator[Collectors]:
    with Collectors(adapter, time_limit) as harness:
        yield harness
