from collections.abc import Iterator

import pytest

from mlconform.contracts.trainer.harness import Trainer
from mlconform.contracts.trainer.protocol import TrainerAdapter


@pytest.fixture
def trainer(adapter: TrainerAdapter) -> Iterator[Trainer]:
    with Trainer(adapter) as harness:
        yield harness
