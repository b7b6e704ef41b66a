"""A batch's loss with its weight, and the mean over the batches of all ranks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from mlconform_reference.ema.ranks import Purpose, Ranks

Weighted = tuple[torch.Tensor, torch.Tensor | float]
Loss = torch.Tensor | Weighted
"""What a user's function returns: a mean, or a sum and the number of targets in it."""

_END: Any = object()


def weighted(loss: Loss) -> Weighted:
    """The mean, and its weight."""
    if not isinstance(loss, tuple):
        return loss, 1
    total, targets = loss
    return total / (targets + (targets == 0)), targets


def mean_over_ranks(
    loss_of: Callable[[Any], Weighted], batches: Iterable[Any], ranks: Ranks
) -> float:
    iterator, last, total, weight = iter(batches), _END, 0.0, 0.0
    while True:
        is_own = (batch := next(iterator, _END)) is not _END
        last = batch if is_own else last
        have, had = ranks.meet(Purpose.EVALUATION, is_own, last is not _END)
        if not all(had):
            raise ValueError(f"Rank {had.index(False)} has no batch to evaluate.")
        if not any(have):
            break
        # A forward pass may be a collective, so a rank that is done repeats one uncounted.
        loss, targets = loss_of(last)
        if is_own:
            total, weight = total + float(loss) * float(targets), weight + float(targets)
    totals, weights = ranks.meet(Purpose.EVALUATION, total, weight)
    return sum(totals) / sum(weights) if any(weights) else math.nan
