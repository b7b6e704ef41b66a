"""Policies that ship, and a user's by name."""

import importlib
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from random import Random
from typing import Any

from mlconform_reference.collector.errors import CollectorError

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
        if source.endswith(".py"):
            # Its functions are then pickled by value, so a worker needs no copy of the file.
            names = runpy.run_path(str(Path(source).expanduser()), run_name="__policy__")
        else:
            names = vars(importlib.import_module(source))
    except Exception as error:
        raise CollectorError(f"Cannot load the policy {name}: {error!r}") from None
    policy: Policy | None = names.get(attribute)
    if not callable(policy):
        raise CollectorError(f"{source} has no function {attribute!r}.")
    return policy
