"""Copy a map's operations, with all that they refer to, into another process."""

import contextlib
import inspect
import io
import marshal
import pickle
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from mlconform_reference.pipeline.transform import Transform

RandomSource = np.random.Generator | np.random.RandomState | random.Random

_registry_lock = threading.Lock()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.generators: list[RandomSource] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, RandomSource):
            self.generators.append(value)
        if isinstance(value, CodeType):
            # cloudpickle would drop the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(transform: Transform, callbacks: Iterable[object]) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    with _copying_modules_of(callbacks):
        pickler.dump(transform)
    pickler.dump(pickler.generators)
    return file.getvalue()


def unpack(package: bytes) -> tuple[Transform, list[RandomSource]]:
    """Also the generators that the operations hold: every copy would draw the same numbers."""
    unpickler = pickle.Unpickler(io.BytesIO(package))
    return unpickler.load(), unpickler.load()


@contextlib.contextmanager
def _copying_modules_of(callbacks: Iterable[object]) -> Iterator[None]:
    """A callback with no instance keeps its state in its module, which a worker would import."""
    names = {
        callback.__module__
        for callback in callbacks
        if inspect.isfunction(callback) or inspect.isclass(getattr(callback, "__self__", None))
    }
    with _registry_lock, contextlib.ExitStack() as stack:
        for name in (names & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
