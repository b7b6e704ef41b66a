from collections.abc import Iterator
from typing import Any

import pytest

from mlconform.contracts.ema.harness import Ema
from mlconform.contracts.ema.protocol import EmaAdapter


@pytest.fixture
def ema(adapter: EmaAdapter[Any]) -> Iterator[Ema]:
    with Ema(adapter) as harness:
        yield harness
