"""Write the state of all ranks as one checkpoint, at once or while training goes on."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mlconform_reference.ema import checkpoint_file, replicas, sharded_files
from mlconform_reference.ema.checkpoint_file import CheckpointError
from mlconform_reference.ema.ranks import Purpose, Ranks
from mlconform_reference.ema.sharding import is_sharded, local


class Request(NamedTuple):
    path: Path
    in_background: bool
    is_for_all: bool
    """Whether a rank that has not asked is at the same point of the run."""


def has_shards(state: object) -> bool:
    return any(is_sharded(each) for _, each in sharded_files.leaves(state))


class Saver:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        # A group serves one thread.
        self._writing_ranks = copy.copy(ranks)
        vars(self._writing_ranks).pop("group", None)
        self._pending: Future[None] | None = None
        self._copies: dict[object, torch.Tensor] = {}

    def save(
        self,
        capture: Callable[[], Mapping[str, Any]],
        request: Request,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """`then` is called when the checkpoint is whole, on the first rank that asked for it."""
        self.ranks.meet(Purpose.SAVE)
        self.take_part(capture, request, then)

    def take_part(
        self,
        capture: Callable[[], Mapping[str, Any]],
        own: Request | None = None,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        requests = {rank: each for rank, each in enumerate(self.ranks.gather(own)) if each}
        if len(paths := {str(each.path) for each in requests.values()}) > 1:
            raise CheckpointError(
                f"The ranks save to different places: {', '.join(sorted(paths))}. One checkpoint "
                "holds them all, so give them the same."
            )
        if len(requests) < self.ranks.count and not all(r.is_for_all for r in requests.values()):
            raise CheckpointError(
                f"Rank {min(requests)} saves alone, while the others have gone on. Call save() on "
                "all ranks."
            )
        self.wait()
        state, path = capture(), requests[min(requests)].path

        def write(ranks: Ranks) -> None:
            _write(path, state, ranks)
            if ranks.rank == min(requests):
                then()

        if all(each.in_background for each in requests.values()):
            state = self._staged(state)
            _ = self._writing_ranks.group  # Made here, where all ranks are at the same point.
            executor = ThreadPoolExecutor(1, "checkpoint")
            self._pending = executor.submit(write, self._writing_ranks)
            executor.shutdown(wait=False)
        else:
            write(self.ranks)

    def wait(self) -> None:
        """Until the last save is whole. It raises what that raised."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_any_failure(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def close(self) -> None:
        self._copies = {}
        self.wait()

    def _staged(self, state: Mapping[str, Any]) -> Any:
        """A copy on the CPU. It reuses the memory of the last, which is several times as quick."""
        earlier, self._copies = self._copies, {}

        @torch.no_grad()
        def copied(place: object, tensor: torch.Tensor) -> torch.Tensor:
            part = local(tensor)
            if part.layout != torch.strided or part.is_quantized or not part.numel():
                return tensor.to("cpu", copy=True)
            key = (
                part.data_ptr(),
                part.device,
                part.dtype,
                tensor.shape,
                part.stride(),
                type(tensor),
            )
            if key not in self._copies:  # Or it is tied to one that has been copied.
                if key in earlier:
                    local(earlier[key]).copy_(part)
                self._copies[key] = earlier[key] if key in earlier else tensor.to("cpu", copy=True)
            return self._copies[key]

        return sharded_files.replaced(state, copied)


def _write(path: Path, state: Mapping[str, Any], ranks: Ranks) -> None:
    if has_shards(state):
        sharded_files.write(path, state, ranks)
        return
    others = replicas.differences(state, ranks)
    with ranks.failing_together():
        if ranks.rank == 0:
            checkpoint_file.write(path, {**state, "ranks": others})
