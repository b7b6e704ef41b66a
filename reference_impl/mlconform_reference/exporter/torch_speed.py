"""Spare torch some needless work while it builds or reads a graph."""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from typing import Any

_OBJECTS_PER_COLLECTION = 50_000
_results: dict[tuple[Any, ...], Any] = {}


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """A graph is many small objects that all stay alive, so frequent collections free nothing."""
    young, *older = gc.get_threshold()
    # A threshold of 0 turns collection off.
    gc.set_threshold(young and max(young, _OBJECTS_PER_COLLECTION), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def resolving_types_once() -> contextlib.AbstractContextManager[None]:
    """torch's loader resolves the annotations of its schema anew for each object in a `.pt2`."""
    return _caching("torch._export.serde.serialize", "typing", "get_type_hints")


def listing_operators_once() -> contextlib.AbstractContextManager[None]:
    """Each conversion to ONNX parses the source of all of onnxscript's operators anew."""
    user = "torch.onnx._internal.exporter._registration"
    return _caching(user, "onnxscript_apis", "get_torchlib_ops")


class _CachingModule:
    """A module, one of whose functions is called only once for the same positional arguments."""

    def __init__(self, module: Any, function: str) -> None:
        self._module = module

        def cached(*arguments: Any, **options: Any) -> Any:
            if (key := (function, *arguments)) not in _results:
                _results[key] = getattr(module, function)(*arguments, **options)
            return _results[key]

        setattr(self, function, cached)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextlib.contextmanager
def _caching(user: str, module: str, function: str) -> Iterator[None]:
    """Only `user` sees the change. A torch that is laid out differently just stays slower."""
    try:
        names = vars(importlib.import_module(user))
    except ImportError:
        names = {}
    if (original := names.get(module)) is None or isinstance(original, _CachingModule):
        yield
        return
    names[module] = _CachingModule(original, function)
    try:
        yield
    finally:
        names[module] = original
