"""The arithmetic of one update, in few calls and with no second copy of the weights."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

STAGE_ELEMENTS = 2**20
"""The most elements that are converted at once: 4 MB of float32, which a CPU keeps in cache."""

_SHORT_VECTOR = 4096
"""Up to this length, joining vectors costs less than a call for each."""

_Index = tuple[int | slice, ...]
_Pick = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Pair(NamedTuple):
    """An average, and the position of its live tensor in the list that `blend` gets."""

    average: torch.Tensor
    position: int
    copied: bool
    guarded: bool
    """Whether an entry may be infinite, which `lerp` would turn into NaN."""


class _Piece(NamedTuple):
    average: torch.Tensor
    position: int
    where: _Index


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


def _views(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Cut `flat` into the shapes of `tensors`."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _packed(pairs: Sequence[Pair]) -> tuple[torch.Tensor, list[Pair]]:
    """Move averages into one flat tensor, so that hundreds of buffers cost a few calls."""
    averages = [pair.average for pair in pairs]
    flat = torch.cat([average.reshape(-1) for average in averages])
    moved = zip(pairs, _views(flat, averages), strict=True)
    return flat, [pair._replace(average=view) for pair, view in moved]


def _picker(positions: Sequence[int]) -> _Pick:
    """Twice as quick as a comprehension. The last entry keeps the result a tuple."""
    pick = operator.itemgetter(*positions, 0)
    return lambda tensors: list(pick(tensors)[:-1])


class _StagedBatch:
    """Tensors that are copied first: of another dtype or device, perhaps infinite, or short."""

    def __init__(
        self,
        pieces: list[_Piece],
        stage: torch.Tensor,
        packed: torch.Tensor | None,
        *,
        joins: bool,
        guarded: bool,
    ) -> None:
        self._pick = _picker([piece.position for piece in pieces])
        self._cuts = [(place, piece.where) for place, piece in enumerate(pieces) if piece.where]
        self._guarded = guarded
        self._averages = [piece.average for piece in pieces]
        self._stage = stage
        self._staged = _views(stage, self._averages)
        self._packed = packed
        self._joins = joins and all(average.dim() == 1 for average in self._averages)

    def blend(self, tensors: Sequence[torch.Tensor], weight: float) -> None:
        sources = self._pick(tensors)
        for place, where in self._cuts:
            sources[place] = sources[place][where]
        if self._joins:
            torch.cat(sources, out=self._stage)  # One kernel, not one copy per vector.
        else:
            torch._foreach_copy_(self._staged, sources)
        if self._packed is None:
            torch._foreach_lerp_(self._averages, self._staged, weight)
            return
        self._packed.lerp_(self._stage, weight)
        if self._guarded:
            # No branch on the values, so a GPU is never waited for.
            torch.where(self._packed.abs() < torch.inf, self._packed, self._stage, out=self._packed)


def _staged_batches(
    pairs: Sequence[Pair], packed: torch.Tensor | None, same_form: bool
) -> Iterator[_StagedBatch]:
    """For pairs of one dtype and device. Their batches take turns on the same scratch memory."""
    total = sum(pair.average.numel() for pair in pairs)
    scratch = pairs[0].average.new_empty(min(STAGE_ELEMENTS, total))
    start = 0
    for batch in _batches(pairs):
        size = sum(piece.average.numel() for piece in batch)
        part = None if packed is None else packed[start : start + size]
        yield _StagedBatch(batch, scratch[:size], part, joins=same_form, guarded=pairs[0].guarded)
        start += size


class ForeachBlender:
    """A plan for one arrangement of dtypes and devices. It holds no live tensor."""

    def __init__(self, pairs: Sequence[Pair], tensors: Sequence[torch.Tensor]) -> None:
        # `_foreach` falls back to one kernel per tensor unless dtype and device are uniform.
        groups: dict[tuple[object, ...], list[Pair]] = defaultdict(list)
        # Small tensors first: a large one evicts the dispatcher's code and data from the cache.
        for pair in sorted(pairs, key=lambda pair: pair.average.numel()):
            average, live = pair.average, tensors[pair.position]
            kinds = average.dtype, average.device, live.dtype, live.device
            short = average.dim() == 1 and 0 < len(average) <= _SHORT_VECTOR and not pair.copied
            groups[pair.copied, pair.guarded, short, *kinds].append(pair)

        self.pairs: list[Pair] = []
        """As given, except that a guarded or short average has moved to other memory."""
        self._copied: list[tuple[list[torch.Tensor], _Pick]] = []
        self._direct: list[tuple[list[torch.Tensor], _Pick]] = []
        self._staged: list[_StagedBatch] = []
        for (copied, guarded, is_short, *forms), members in groups.items():
            packed, group = _packed(members) if guarded or is_short else (None, members)
            self.pairs += group
            same_form = forms[:2] == forms[2:]
            if copied or (same_form and packed is None):
                columns = [pair.average for pair in group], _picker([p.position for p in group])
                (self._copied if copied else self._direct).append(columns)
            else:
                self._staged += _staged_batches(group, packed, same_form)

    def blend(self, tensors: Sequence[torch.Tensor], decay: float) -> None:
        if decay == 0:
            # A true copy: `lerp` would carry a NaN over from the old average.
            for pair in self.pairs:
                pair.average.copy_(tensors[pair.position])
            return
        for averages, pick in self._copied:
            torch._foreach_copy_(averages, pick(tensors))
        for batch in self._staged:
            batch.blend(tensors, 1 - decay)
        for averages, pick in self._direct:
            torch._foreach_lerp_(averages, pick(tensors), 1 - decay)
