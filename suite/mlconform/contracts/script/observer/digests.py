"""Integers that tell whether tensors are the same, quickly enough for every update."""

from __future__ import annotations

import ctypes
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_TENSORS = 8


def of(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def local(tensor: Tensor) -> Tensor:
    """This rank's values, in one dimension. They are copied only if they have gaps."""
    if isinstance(tensor, UninitializedTensorMixin):
        return torch.zeros(0)
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    if inner := getattr(tensor, "__tensor_flatten__", None):  # It only wraps others.
        return local(getattr(tensor, inner()[0][0]))
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return torch.zeros(0)
    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).contiguous().view(-1)


def sums(tensors: Iterable[Tensor]) -> list[int]:
    """Of each one's bits, whatever their order. It runs at the speed of memory, on any device."""
    bits = (each.view(_INTEGERS[each.element_size()]) for each in map(local, tensors))
    totals = [
        each.sum(dtype=torch.int64 if each.element_size() == 8 else torch.int32) for each in bits
    ]
    return list(map(int, totals))


def of_bytes(tensor: Tensor) -> int | None:
    """This one sees the order too. None for a tensor without memory, as under `vmap`."""
    try:
        values = local(tensor.detach().contiguous()).cpu()
        memory = ctypes.c_char * (values.numel() * values.element_size())
        return zlib.crc32(memory.from_address(values.data_ptr()))
    except RuntimeError:
        return None


def of_generators() -> int:
    states = [torch.default_generator.get_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return of(list(map(of_bytes, states)))


def tensors_in(value: Any) -> list[Tensor]:
    """The first few, from lists, dicts and objects such as a model's output."""

    def walk(value: Any, depth: int) -> Iterator[Tensor]:
        if isinstance(value, Tensor):
            yield value
        elif depth and not isinstance(value, (torch.nn.Module, type)):
            if not isinstance(value, (list, tuple)):
                value = (
                    value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
                ).values()
            for each in itertools.islice(value, 4 * _MOST_TENSORS):
                yield from walk(each, depth - 1)

    return list(itertools.islice(walk(value, 4), _MOST_TENSORS))
