"""Put the observer around functions, also those of modules that are not yet imported."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap(name: str, around: Callable[..., Any], *owners: Any) -> None:
    """Calls become `around(original, *arguments)`. All owners hold the same function."""
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def observed(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    for owner in owners:
        setattr(owner, name, observed)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_looking = name, action, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            wrap("exec_module", self._execute, spec.loader)
        return spec

    def _execute(self, original: Callable[[ModuleType], None], module: ModuleType) -> None:
        original(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action(module)
