"""Defaults from `[tool.mlconform]` in the user's pyproject.toml."""

import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlconform.errors import UsageError, unknown

_TABLE = "[tool.mlconform]"
# These describe one target, and would be wrong for another.
_OF_THE_TARGET = ("component", "requirement", "known-failures", "require-capability")


def read_defaults(options: Mapping[str, Mapping[str, Any]], target: str | None) -> dict[str, Any]:
    """From the nearest pyproject.toml, as they would be typed in the working directory."""
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if not (path := next(filter(os.path.isfile, files), None)):
        return {}
    try:
        table = _table(path, ["target", *options])
        defaults = {
            key: _typed(key, table[key], options.get(key, {}), path.parent) for key in table
        }
    except UsageError as error:
        raise UsageError(f"In {_TABLE} of {path}: {error}") from None
    if "target" not in defaults:
        return defaults
    if target is not None and _identity(target) != _identity(str(defaults["target"])):
        return {key: value for key, value in defaults.items() if key not in _OF_THE_TARGET}
    return defaults | {"name": table["target"]}


def _identity(target: str) -> object:
    source, _, attribute = target.rpartition(":")
    return (os.path.realpath(source), attribute) if source.endswith(".py") else target


def _table(path: Path, keys: Collection[str]) -> dict[str, Any]:
    try:
        if b"mlconform" not in (content := path.read_bytes()):
            return {}
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        raise UsageError(f"The file cannot be read: {error}.") from None
    table = tools.get("mlconform", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"It is {table!r}. Make it one table.")
    for key in table.keys() - set(keys):
        raise UsageError(unknown("key", key, keys))
    return table


def _typed(key: str, value: object, option: Mapping[str, Any], folder: Path) -> object:
    if option.get("action") == "store_true":
        if not isinstance(value, bool):
            raise UsageError(f"`{key}` is {value!r}. Make it true or false.")
        return value
    if option.get("action") == "append":
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"`{key}` is {value!r}. Make it a list of quoted names.")
        return names
    if option.get("metavar") == "SECONDS":
        return str(value)
    if not isinstance(value, str) or not value:
        hint = " For several adapters, name a list of them." if key == "target" else ""
        raise UsageError(f"`{key}` is {value!r}. Make it one quoted string.{hint}")
    if option.get("metavar") == "FILE" or value.rpartition(":")[0].endswith(".py"):
        return os.path.relpath(folder / os.path.expanduser(value))  # noqa: PTH111
    return value
