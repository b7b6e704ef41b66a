"""Find the objects that a run's data, loss and hooks refer to, each under a repeatable path."""

import contextlib
import functools
import logging
import os
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from mlconform_reference._code_names import with_nested

MOST_ITEMS = 1000
"""A longer list or dict is taken for samples, and is not searched."""

_MOST_OBJECTS = 100_000
_LEAVES = (
    *(type(None), bool, int, float, str, bytes, np.generic, np.ndarray, torch.Tensor),
    *(ModuleType, logging.Logger),
)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    "<frozen ",
)


def reachable(roots: Mapping[str, object], skip: Iterable[int]) -> Iterator[tuple[str, Any]]:
    """Each root in turn, and what is nearest to it first. `skip` has ids. No user code runs."""
    seen: dict[int, object] = dict.fromkeys(skip)
    for root in roots.items():
        queue, count = deque([root]), 0
        while queue:
            path, value = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            yield path, value
            if count < _MOST_OBJECTS:
                parts = [
                    (path + s, p) for s, p in _parts(value) if not issubclass(type(p), _LEAVES)
                ]
                queue += parts
                count += len(parts)


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    # Not `isinstance`, which would ask a lazy proxy for its class. And copies of the containers,
    # which a prefetching thread may change meanwhile.
    kind = type(value)
    # The state of sharding is large, holds no generator, and differs between layouts.
    if str(kind.__module__).startswith("torch.distributed.") and not issubclass(kind, nn.Module):
        return
    if issubclass(kind, dict) and dict.__len__(value) <= MOST_ITEMS:
        items = list(dict.items(value))
        yield from ((f"[{key!r}]", item) for key, item in items if type(key) in (str, int))
    elif kind in (list, tuple) and len(value) <= MOST_ITEMS:
        yield from ((f"[{index}]", item) for index, item in enumerate(list(value)))
    elif kind is FunctionType:
        yield from ((f":{name}", part) for name, part in _variables(value))
    elif kind is MethodType:
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif kind is BuiltinMethodType:
        yield ".__self__", value.__self__
    elif kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif not issubclass(kind, type):
        yield from ((f".{name}", part) for name, part in _attributes(value))


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    kind = type(value)
    own: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        own = dict(object.__getattribute__(value, "__dict__"))
    if issubclass(kind, DataLoader):
        own.pop("_iterator", None)  # Of the epoch that has ended.
    yield from own.items()
    for base in kind.__mro__:
        members = vars(base)
        if any(map(_is_users_function, members.values())):
            yield from members.items()
        if "__slots__" in members:
            for name, member in members.items():
                if type(member).__name__ == "member_descriptor":
                    with contextlib.suppress(AttributeError):
                        yield name, member.__get__(value)


def _is_users_function(value: Any) -> bool:
    return (
        type(value) is FunctionType
        and not value.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
        and not str(value.__module__).startswith("mlconform_reference.")
    )


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Its closure and defaults and, unless it is a library's, the globals that it names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
    yield "defaults", function.__defaults__
    yield from (function.__kwdefaults__ or {}).items()
    if _is_users_function(function):
        names = dict.fromkeys(n for code in with_nested(function.__code__) for n in code.co_names)
        for name in filter(function.__globals__.__contains__, names):
            yield name, (value := function.__globals__[name])
            if type(value) is ModuleType and _is_users_module(value):
                yield from ((f"{name}.{n}", vars(value)[n]) for n in names if n in vars(value))


def _is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and not file.startswith(_LIBRARY_FOLDERS)
