"""Compare what the ranks hold, without sending it."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from mlconform_reference.ema.ranks import Ranks
from mlconform_reference.ema.sharding import Layout, is_sharded, local

_Path = tuple[Any, ...]

Differences = list[tuple[_Path, Any]]
"""Where one rank's nested dicts differ from the first rank's, and what they hold there."""


def fingerprint(value: Any) -> Any:
    """A digest, or for a dict one of each value."""
    if isinstance(value, dict):
        return {key: fingerprint(each) for key, each in value.items()}
    if not isinstance(value, torch.Tensor) or value.is_quantized:
        return hashlib.sha256(pickle.dumps(value)).digest()
    flat = value.detach().cpu().to_dense().resolve_conj().contiguous().view(-1)
    return tuple(value.shape), hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()


def differences(state: Mapping[str, Any], ranks: Ranks) -> list[Differences]:
    """For each rank after the first. Replicas of the weights are neither sent nor saved."""
    if ranks.count == 1:
        return []
    own = fingerprint(state)
    return ranks.gather(list(_differences(state, own, ranks.gather(own)[0], ())))[1:]


def _differences(value: Any, own: Any, first: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(own, dict) and isinstance(first, dict) and own.keys() == first.keys():
        for key in own:
            yield from _differences(value[key], own[key], first[key], (*path, key))
    elif own != first:
        # On the CPU, or each rank would unpickle it onto this one's GPU.
        yield path, value.cpu() if isinstance(value, torch.Tensor) else value


def take_over(state: Any, changes: Sequence[tuple[_Path, Any]]) -> None:
    """Turn the first rank's state into another's."""
    for (*parents, key), value in changes:
        holder = state
        for parent in parents:
            holder = holder[parent]
        holder[key] = value


def refuse_unequal_replicas(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> None:
    """Unlike DDP, sharding leaves each rank with the copies that it has built itself."""
    own = {}
    for name, tensor in tensors.items():
        layout = Layout.of(tensor) if is_sharded(tensor) else None
        if not layout or layout.parts < ranks.count:
            own[name, layout.own_place if layout else ()] = fingerprint(local(tensor))
    first_seen: dict[object, tuple[int, Any]] = {}
    for rank, digests in enumerate(ranks.gather(own)):
        for key, digest in digests.items():
            other, due = first_seen.setdefault(key, (rank, digest))
            if digest != due:
                raise ValueError(
                    f"Ranks {other} and {rank} hold different values of {key[0]}. Build the model "
                    "from the same seed on all ranks, and seed each differently only afterwards."
                )
