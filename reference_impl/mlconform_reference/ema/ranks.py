"""The ranks of one DDP model, which train as one run. Any other process is a run of its own."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from mlconform_reference.ema.checkpoint_file import CheckpointError

_Value = TypeVar("_Value")
_Path = tuple[Any, ...]

Differences = list[tuple[_Path, Any]]
"""Where one rank's nested dicts differ from the first rank's, and what they hold there."""


class Ranks:
    """Every rank must make the same calls, in the same order."""

    def __init__(self, model: nn.Module) -> None:
        wrappers = (
            m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)
        )
        self._group = next((wrapper.process_group for wrapper in wrappers), None)
        self.rank: int = self._group.rank() if self._group else 0
        self.count: int = self._group.size() if self._group else 1

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value, self._group)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An exception on one rank raises on all, so that none waits for it."""
        try:
            yield
        except Exception as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise CheckpointError(f"Rank {rank} cannot go on. {message}")

    def differences(self, state: Mapping[str, Any]) -> list[Differences]:
        """For each rank after the first. Replicas of the weights are neither sent nor saved."""
        own = fingerprint(state)
        found = list(_differences(state, own, self.gather(own)[0], ()))
        return self.gather(found)[1:]


def fingerprint(value: Any) -> Any:
    """A digest, or for a dict one of each value."""
    if isinstance(value, dict):
        return {key: fingerprint(each) for key, each in value.items()}
    if not isinstance(value, torch.Tensor) or value.is_quantized:
        return hashlib.sha256(pickle.dumps(value)).digest()
    flat = value.detach().cpu().to_dense().resolve_conj().contiguous().view(-1)
    return tuple(value.shape), hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()


def _differences(value: Any, own: Any, first: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(own, dict) and isinstance(first, dict) and own.keys() == first.keys():
        for key in own:
            yield from _differences(value[key], own[key], first[key], (*path, key))
    elif own != first:
        # On the CPU, or each rank would unpickle it onto this one's GPU.
        yield path, value.cpu() if isinstance(value, torch.Tensor) else value


def take_over(state: Any, differences: Sequence[tuple[_Path, Any]]) -> None:
    """Turn the first rank's state into another's."""
    for (*parents, key), value in differences:
        holder = state
        for parent in parents:
            holder = holder[parent]
        holder[key] = value
