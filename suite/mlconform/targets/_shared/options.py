"""Keep an adapter running on a framework's earlier releases."""

import inspect
from typing import Any


def with_known_options(function: Any, *arguments: Any, **options: Any) -> Any:
    """Call it as a user of this release would, without the options that came later."""
    known = inspect.signature(function).parameters
    return function(*arguments, **{name: options[name] for name in options if name in known})
