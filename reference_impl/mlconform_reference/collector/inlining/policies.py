"""Policies that ship, and a user's by name."""

import importlib
import importlib.util
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from random import Random
from typing import Any

import cloudpickle

from mlconform_reference.collector.errors import CollectorError, describe

Features = Mapping[str, Any]
"""One call site's, by clang's names. A value is a number, or a list if it has several."""

Policy = Callable[[Features, Random], object]
"""Returns whether to inline. The generator's seed follows from the collector's."""


def few_users(features: Features, random: Random) -> bool:
    """A callee can be deleted once all its calls are inlined."""
    return bool(features["callee_users"] <= 2 or features["cost_estimate"] < 0)


SHIPPED: Mapping[str, Policy] = {
    "few-users": few_users,
    "random": lambda features, random: random.random() < 0.5,
    "never": lambda features, random: False,
    "always": lambda features, random: True,
}


def load_policy(name: str) -> Policy:
    if name in SHIPPED:
        return SHIPPED[name]
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise CollectorError(
            f"Unknown policy {name!r}. Choose from {', '.join(SHIPPED)}, or name your own as "
            "module:function or path/to/file.py:function."
        )
    try:
        names = (
            _run_file(source) if source.endswith(".py") else vars(importlib.import_module(source))
        )
    except (Exception, SystemExit) as error:
        raise CollectorError(f"Cannot load the policy {name}: {describe(error)}") from None
    policy: Policy | None = names.get(attribute)
    if not callable(policy):
        raise CollectorError(f"{source} has no function {attribute!r}.")
    return policy


def _run_file(source: str) -> Mapping[str, Any]:
    """Its functions are pickled by value, so another machine needs no copy of the file."""
    path = Path(source).expanduser().absolute()
    sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if not found or found.origin != str(path):
        return runpy.run_path(str(path), run_name="__policy__")
    # Under its own name where that is free, since a cached function is pickled by name.
    module = importlib.import_module(path.stem)
    cloudpickle.register_pickle_by_value(module)
    return vars(module)
