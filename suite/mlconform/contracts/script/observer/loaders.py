"""The batches of each `DataLoader`, and the rows that its sampler chose for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from . import digests
from .events import Batch
from .patching import wrap
from .recorder import Recorder

_MOST_PREFETCHED = 1024


@dataclass
class _Epoch:
    sampling: object
    """The sampler's iterator, which a loader with persistent workers replaces each epoch."""
    position: int = 0
    first_step: int | None = None
    has_trained: bool = False
    rows: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST_PREFETCHED))


def _is_shuffled(sampler: Any, depth: int = 4) -> bool:
    if "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", None) is True:
        return True
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return depth > 0 and any(_is_shuffled(each, depth - 1) for each in inner if each is not None)


class Loaders:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._epochs: Any = WeakIdKeyDictionary()
        wrap("_next_index", self._next_index, _BaseDataLoaderIter)
        wrap("__next__", self._next, _BaseDataLoaderIter)

    def _epoch(self, iterator: Any) -> _Epoch:
        epoch: _Epoch | None = self._epochs.get(iterator)
        if epoch is None or epoch.sampling is not iterator._sampler_iter:
            epoch = self._epochs[iterator] = _Epoch(iterator._sampler_iter)
        return epoch

    def _next_index(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        indices = original(iterator)
        with self._recorder.guard():
            self._epoch(iterator).rows.append(digests.of(indices))
        return indices

    def _next(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        batch = original(iterator)
        with self._recorder.guard():
            self._note(iterator, batch)
        return batch

    def _note(self, iterator: Any, batch: object) -> None:
        recorder, epoch, dataset = self._recorder, self._epoch(iterator), iterator._dataset
        if epoch.first_step is None:
            epoch.first_step = recorder.step
        elif recorder.step > epoch.first_step and not epoch.has_trained:
            epoch.has_trained = True
            recorder.epochs += 1
        has_rows = epoch.rows and not isinstance(dataset, IterableDataset)
        event = Batch(
            # By its dataset, since a script may make a new loader for each epoch.
            loader=id(dataset),
            position=epoch.position,
            rows=epoch.rows.popleft() if has_rows else None,
            tensors=list(map(digests.of_bytes, digests.tensors_in(batch))),
            is_shuffled=_is_shuffled(iterator._index_sampler),
            workers=iterator._num_workers,
        )
        recorder.record(event)
        epoch.position += 1
