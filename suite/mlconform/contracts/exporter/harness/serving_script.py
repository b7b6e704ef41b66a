"""A process that has an artifact's runtime and not the model's source. It runs as a script."""

import functools
import gc
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any


class _Without:
    """A finder for which some modules are not installed."""

    def __init__(self, finder: Any, absent: Collection[str]) -> None:
        self._finder = finder
        self._absent = absent

    def find_spec(self, name: str, *arguments: Any, **options: Any) -> Any:
        return None if name in self._absent else self._finder.find_spec(name, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)


def _prepare(order: dict[str, Any]) -> None:
    sys.path[:] = order["sys.path"]
    # Garbage collection takes a third of the time of a framework's import, and frees little.
    gc.disable()
    for name in order["runtime"]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    sys.meta_path[:] = [_Without(finder, order["absent"]) for finder in sys.meta_path]


def _serve(order: dict[str, Any], arguments: tuple[Any, ...], answer: str) -> None:
    load = getattr(importlib.import_module(order["module"]), order["function"])
    outputs = dict(load(*arguments)(pickle.loads(order["inputs"])))
    Path(answer).write_bytes(pickle.dumps(outputs))


def _in_a_fork(work: Callable[[], object]) -> None:
    if not (child := os.fork()):
        try:
            work()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def main(order: dict[str, Any]) -> None:
    """Serve the first artifact. Forks serve the others, if that is safe, to save their imports."""
    _prepare(order)
    first, *others = order["artifacts"]
    if others:
        _in_a_fork(lambda: None)  # OpenBLAS ends its threads at a fork.
        for artifact in others if len(list(Path("/proc/self/task").iterdir())) == 1 else ():
            _in_a_fork(functools.partial(_serve, order, *artifact))
    _serve(order, *first)


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()))
