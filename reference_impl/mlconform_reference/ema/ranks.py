"""The ranks of one model, which train as one run. Any other process is a run of its own."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from mlconform_reference.ema.checkpoint_file import CheckpointError
from mlconform_reference.ema.sharding import Layout, is_sharded, reshard

_Value = TypeVar("_Value")
_MOST_NUMBERS = 4


class Purpose(Enum):
    """Why a rank has come to a meeting. One that has come for another has gone astray."""

    BATCH = "about to train on a batch"
    STEP = "about to step the optimiser"
    EVALUATION = "evaluating"
    SAVE = "saving"
    OUTCOME = "at the end of its hooks"


_PURPOSES = list(Purpose)


def _group_of(model: nn.Module) -> Any:
    reshard(model)
    meshes = {Layout.of(each).mesh for each in model.parameters() if is_sharded(each)}
    ddp = (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel))
    groups = [wrapper.process_group for wrapper in ddp]
    # Even a mesh of some ranks is a slice: the others hold its replicas.
    return distributed.group.WORLD if meshes else next(iter(groups), None)


class Ranks:
    """Every rank must make the same calls, in the same order."""

    def __init__(self, model: nn.Module) -> None:
        self._models_group = _group_of(model)
        self.rank: int = self._models_group.rank() if self._models_group else 0
        self.count: int = self._models_group.size() if self._models_group else 1

    def are_those_of(self, model: nn.Module) -> bool:
        return _group_of(model) is self._models_group

    @functools.cached_property
    def group(self) -> Any:
        """On the CPU and apart from the model's, so that it waits for no GPU."""
        if not self._models_group:
            return None
        members = distributed.get_process_group_ranks(self._models_group)
        is_a_part = len(members) < distributed.get_world_size()
        backend = self._models_group._get_backend(self._models_group._device_types[0])
        return distributed.new_group(
            members, backend.options._timeout, "gloo", use_local_synchronization=is_a_part
        )

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self.group)
        return values

    def meet(
        self, purpose: Purpose, *numbers: float, join_a_save: Callable[[], None] | None = None
    ) -> list[list[float]]:
        """For each of the numbers, its value on every rank.

        With `join_a_save`, this rank first takes part in any save that another has begun.
        """
        if self.count == 1:
            return [[number] for number in numbers]
        padding = [0] * (_MOST_NUMBERS - len(numbers))
        own = [_PURPOSES.index(purpose), bool(join_a_save), *numbers, *padding]
        rows = list(torch.empty(self.count, len(own), dtype=torch.float64, device="cpu"))
        distributed.all_gather(rows, rows[0].new_tensor(own), self.group)
        codes, would_join, *columns = torch.stack(rows).T.tolist()
        purposes = [_PURPOSES[int(code)] for code in codes]
        if len(set(purposes)) > 1:
            pairs = zip(purposes, would_join, strict=True)
            if Purpose.SAVE not in purposes or not all(p is Purpose.SAVE or j for p, j in pairs):
                raise CheckpointError(_astray(purposes))
            if join_a_save:
                join_a_save()
                return self.meet(purpose, *numbers, join_a_save=join_a_save)
        return columns[: len(numbers)]

    @contextmanager
    def failing_together(self, join_a_save: Callable[[], None] | None = None) -> Iterator[None]:
        """An exception or an exit on one rank is one on all. The block has no collective."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.meet(Purpose.OUTCOME, True, join_a_save=join_a_save)
            self.gather(error if type(error) is SystemExit else str(error))
            raise
        if any(*self.meet(Purpose.OUTCOME, False, join_a_save=join_a_save)):
            for rank, ending in enumerate(self.gather(None)):
                if isinstance(ending, SystemExit):
                    raise ending
                if ending is not None:
                    raise CheckpointError(f"Rank {rank} cannot go on. {ending}")


def _astray(purposes: list[Purpose]) -> str:
    other = next(rank for rank, purpose in enumerate(purposes) if purpose is not purposes[0])
    return (
        f"Rank 0 is {purposes[0].value}, while rank {other} is {purposes[other].value}. Give all "
        "ranks the same hooks, and call save() on all of them."
    )
