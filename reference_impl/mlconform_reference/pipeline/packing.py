"""Copy a map's operations, with all that they refer to, into another process."""

import contextlib
import functools
import inspect
import io
import marshal
import pickle
import random
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from mlconform_reference.pipeline.errors import BadRow
from mlconform_reference.pipeline.transform import Transform

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

_registry_lock = threading.Lock()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.generators: list[Any] = []

    def reducer_override(self, value: object) -> Any:
        torch_generator = getattr(sys.modules.get("torch"), "Generator", ())
        if isinstance(value, (_GENERATORS, torch_generator)):
            self.generators.append(value)
        if isinstance(value, CodeType):
            # cloudpickle would drop the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(transform: Transform, callbacks: Sequence[object]) -> bytes:
    """A callback may change globals, which a worker that imports their module would never see."""
    # With no instance, a callback has nowhere else to keep its state.
    needed = {_module_of(each) for each in callbacks if _has_no_instance(each)}
    involved = [*callbacks, *transform.operations] if callbacks else []
    likely = {name for name in map(_module_of, involved) if _is_users_own(name)}
    if not likely <= needed:
        with contextlib.suppress(Exception):
            return _pickled(transform, needed | likely)
    return _pickled(transform, needed)


def unpack(package: bytes) -> tuple[Transform, list[Any]]:
    """Also the generators that the operations hold: every copy would draw the same numbers."""
    unpickler = pickle.Unpickler(io.BytesIO(package))
    try:
        return unpickler.load(), unpickler.load()
    except Exception as error:
        raise BadRow(
            f"A worker process cannot load the operations. {type(error).__name__}: {error}. "
            "Define that in a module that it can import, or set python_multiprocessing=False."
        ) from error


def _pickled(transform: Transform, modules_to_copy: set[str]) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    names = {name for name in modules_to_copy if name in sys.modules}
    with _registry_lock, contextlib.ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        pickler.dump(transform)
    pickler.dump(pickler.generators)
    return file.getvalue()


def _unwrapped(function: object) -> object:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _module_of(function: object) -> str:
    return getattr(_unwrapped(function), "__module__", None) or ""


def _has_no_instance(callback: object) -> bool:
    function = _unwrapped(callback)
    return inspect.isfunction(function) or inspect.isclass(getattr(function, "__self__", None))


def _is_users_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    installed = not file or {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not installed and module.partition(".")[0] not in sys.stdlib_module_names
