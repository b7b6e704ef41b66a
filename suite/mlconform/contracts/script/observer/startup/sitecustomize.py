"""Python imports this as it starts, since an audit puts this folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [each for each in sys.path if each != str(_FOLDER)]
# By its path, since the command's Python need not have mlconform.
_load(importlib.util.spec_from_file_location("mlconform_observer", _FOLDER.parent / "__init__.py"))
importlib.import_module("mlconform_observer.install").install()
_load(importlib.machinery.PathFinder.find_spec("sitecustomize"))
