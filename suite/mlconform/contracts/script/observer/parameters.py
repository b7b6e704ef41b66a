"""What can be read from an optimiser's parameters, their gradients and its state."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import digests

_SAMPLED_GRADIENTS = 8
_MOST_NAMED = 3
_MOST_UNREGISTERED = 256
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


def of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def gradient(optimizer: Optimizer) -> int | None:
    """A digest of a sample of its gradients. None if it has none, or only zeros."""
    found = [each.grad for each in of(optimizer) if each.grad is not None]
    sample = found[:: max(1, len(found) // _SAMPLED_GRADIENTS)]
    sums = digests.sums(sample)
    return digests.of([len(found), sums]) if any(sums) or any(digests.sums(found)) else None


def state(optimizers: Iterable[Optimizer]) -> int:
    """Numbers count by their value, since loading may make tensors of them."""

    def described(value: Any) -> object:
        if isinstance(value, Tensor) and value.dim():
            return digests.sums([value])
        return float(value) if isinstance(value, (Tensor, int, float)) else None

    entries = (
        (place, str(key), described(value))
        for optimizer in optimizers
        for place, parameter in enumerate(of(optimizer))
        for key, value in sorted(_entries(optimizer.state.get(parameter)), key=lambda e: str(e[0]))
    )
    return digests.of([entry for entry in entries if entry[2] is not None])


def _entries(state: object) -> Iterable[tuple[object, object]]:
    return state.items() if isinstance(state, dict) else ()


def not_finite(tensors: list[Tensor]) -> set[int]:
    """Their places."""
    totals = [digests.local(each).sum(dtype=torch.float32) for each in tensors]
    suspects = (place for place, total in enumerate(totals) if not total.isfinite())
    return {place for place in suspects if not digests.local(tensors[place]).isfinite().all()}


def strays(tensors: list[Tensor], models: Iterable[nn.Module]) -> list[str]:
    """A layer that was replaced leaves parameters that get no gradient and are in no module."""
    idle = {id(each): each for each in tensors if each.requires_grad and each.grad is None}
    for each in (each for model in models for each in model.parameters()):
        idle.pop(id(each), None)
    for each in gc.get_objects() if idle else ():
        if issubclass(type(each), nn.Module):
            for parameter in vars(each).get("_parameters", {}).values():
                idle.pop(id(parameter), None)
    return [str(list(each.shape)) for each in idle.values()][:_MOST_NAMED]


def _named_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """With those in a plain list or dict, which torch does not register."""
    yield from model.named_parameters()
    for prefix, module in model.named_modules():
        for attribute in sorted(vars(module).keys() - _TORCHS_ATTRIBUTES):
            value = vars(module)[attribute]
            if type(value) not in (list, tuple, dict) or len(value) > _MOST_UNREGISTERED:
                continue
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                name = f"{prefix}.{attribute}[{key!r}]".lstrip(".")
                if isinstance(item, nn.Parameter):
                    yield name, item
                elif isinstance(item, nn.Module):
                    yield from item.named_parameters(name)


def orphans(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> dict[str, int]:
    held = {id(each) for optimizer in optimizers for each in of(optimizer)}
    found = [
        (f"{type(model).__name__}.{name}", each)
        for model in models
        for name, each in _named_parameters(model)
        if id(each) not in held and each.is_leaf and each.grad is not None
    ]
    return {name: digests.sums([each])[0] for name, each in found[:_MOST_NAMED]}
