"""The arithmetic of one update, in few calls and with no second copy of the weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

STAGE_ELEMENTS = 2**20
"""The most elements that are converted at once: 4 MB of float32, which a CPU keeps in cache."""

_Index = tuple[int | slice, ...]


class Pair(NamedTuple):
    """An average, and the position of its live tensor in the list that `Blender.blend` gets."""

    average: torch.Tensor
    position: int
    copied: bool
    guarded: bool
    """Whether an entry may be infinite, which `lerp` would turn into NaN."""


class _Piece(NamedTuple):
    average: torch.Tensor
    position: int
    index: _Index


def _pieces(pair: Pair, index: _Index = ()) -> Iterator[_Piece]:
    """Cut a tensor into views that each fit the stage."""
    part = pair.average[index] if index else pair.average
    if part.numel() <= STAGE_ELEMENTS:
        yield _Piece(part, pair.position, index)
    elif rows := STAGE_ELEMENTS // part[0].numel():
        for start in range(0, len(part), rows):
            cut = slice(start, start + rows)
            yield _Piece(part[cut], pair.position, (*index, cut))
    else:
        for row in range(len(part)):
            yield from _pieces(pair, (*index, row))


def _batches(pairs: Sequence[Pair]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    size = 0
    for piece in (piece for pair in pairs for piece in _pieces(pair)):
        if size + piece.average.numel() > STAGE_ELEMENTS:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.average.numel()
    yield batch


class _Stage:
    """Flat scratch memory, seen as one view per piece of a batch."""

    def __init__(self, memory: torch.Tensor, batch: Sequence[_Piece]) -> None:
        sizes = [piece.average.numel() for piece in batch]
        self.flat = memory[: sum(sizes)]
        parts = zip(self.flat.split(sizes), batch, strict=True)
        self.views = [part.view(piece.average.shape) for part, piece in parts]


@dataclass(frozen=True)
class _StagedBatch:
    """Tensors that `lerp` cannot take as they are: another dtype or device, or infinite."""

    pieces: list[_Piece]
    averages: list[torch.Tensor]
    live: _Stage
    guard: _Stage | None

    def blend(self, tensors: Sequence[torch.Tensor], weight: float) -> None:
        sources = [tensors[p][index] if index else tensors[p] for _, p, index in self.pieces]
        torch._foreach_copy_(self.live.views, sources)
        if self.guard is None:
            torch._foreach_lerp_(self.averages, self.live.views, weight)
            return
        # Flat, so that hundreds of buffers cost five calls, and a GPU is never waited for.
        torch._foreach_copy_(self.guard.views, self.averages)
        blended = self.guard.flat.lerp_(self.live.flat, weight)
        torch.where(blended.isfinite(), blended, self.live.flat, out=blended)
        torch._foreach_copy_(self.averages, self.guard.views)


def _staged_batches(pairs: Sequence[Pair]) -> Iterator[_StagedBatch]:
    """For pairs of one dtype and device. Their batches take turns on the same scratch memory."""
    size = min(STAGE_ELEMENTS, sum(pair.average.numel() for pair in pairs))
    live = pairs[0].average.new_empty(size)
    guard = torch.empty_like(live) if pairs[0].guarded else None
    for batch in _batches(pairs):
        averages = [piece.average for piece in batch]
        yield _StagedBatch(
            batch, averages, _Stage(live, batch), None if guard is None else _Stage(guard, batch)
        )


class Blender:
    """A plan for one arrangement of dtypes and devices. It holds no live tensor."""

    def __init__(self, pairs: Sequence[Pair], tensors: Sequence[torch.Tensor]) -> None:
        # `_foreach` falls back to one kernel per tensor unless dtype and device are uniform.
        groups: dict[tuple[object, ...], list[Pair]] = defaultdict(list)
        for pair in pairs:
            average, live = pair.average, tensors[pair.position]
            kinds = average.dtype, average.device, live.dtype, live.device
            groups[pair.copied, pair.guarded, *kinds].append(pair)

        self._pairs = pairs
        self._copied: list[tuple[list[torch.Tensor], list[int]]] = []
        self._direct: list[tuple[list[torch.Tensor], list[int]]] = []
        self._staged: list[_StagedBatch] = []
        for (copied, guarded, *kinds), group in groups.items():
            if copied or (not guarded and kinds[:2] == kinds[2:]):
                columns = [pair.average for pair in group], [pair.position for pair in group]
                (self._copied if copied else self._direct).append(columns)
            else:
                self._staged += _staged_batches(group)

    def blend(self, tensors: Sequence[torch.Tensor], decay: float) -> None:
        if decay == 0:
            # A true copy: `lerp` would carry a NaN over from the old average.
            for pair in self._pairs:
                pair.average.copy_(tensors[pair.position])
            return
        for averages, positions in self._direct:
            torch._foreach_lerp_(averages, [tensors[position] for position in positions], 1 - decay)
        for batch in self._staged:
            batch.blend(tensors, 1 - decay)
        for averages, positions in self._copied:
            torch._foreach_copy_(averages, [tensors[position] for position in positions])
