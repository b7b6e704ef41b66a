"""Read, save and restore torchdata's `StatefulDataLoader`."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from mlconform.contracts.pipeline import Arrays, Pipeline, Reader


class StatefulLoader(Pipeline):
    def __init__(self, loader: Any, counts_epochs: Any = None) -> None:
        """`counts_epochs` is the sampler or the dataset whose `set_epoch` the user must call."""
        self.loader, self._counts_epochs, self.epoch = loader, counts_epochs, -1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if self._counts_epochs is not None:
            self._counts_epochs.set_epoch(epoch)

    def iterate(self, epochs: int) -> Reader:
        self.set_epoch(self.epoch + 1)
        return _Reader(self)


class _Reader(Reader):
    def __init__(self, pipeline: StatefulLoader) -> None:
        # The position is loaded into the loader, so its iterator is made only at the first read.
        self._pipeline = pipeline
        self._iterator: Any = None

    def read(self) -> Arrays | None:
        if self._iterator is None:
            self._iterator = iter(self._pipeline.loader)
        item = next(self._iterator, None)
        return item and {name: np.asarray(tensor) for name, tensor in item.items()}

    def close(self) -> None:
        self._iterator = None

    def save(self, folder: Path) -> None:
        state = self._pipeline.epoch, self._pipeline.loader.state_dict()
        (folder / "loader.pkl").write_bytes(pickle.dumps(state))

    def load(self, folder: Path) -> None:
        epoch, state = pickle.loads((folder / "loader.pkl").read_bytes())
        self._pipeline.set_epoch(epoch)
        self._pipeline.loader.load_state_dict(state)
