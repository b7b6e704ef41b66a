"""Defaults from `[tool.mlconform]` in the user's pyproject.toml."""

import difflib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mlconform.core.errors import UsageError, unknown
from mlconform.core.options import Kind, Option
from mlconform.core.toml_file import read_toml

_HEADING = ("tool", "mlconform")
_TABLE = "[tool.mlconform]"
# The keys that tell a misplaced table of ours from another tool's entry about this package.
_TELLING_KEYS = (
    *("target", "component", "requirement", "known-failures", "require-capability", "device"),
    *("strict", "thorough", "timeout", "json", "html", "markdown", "junit", "command"),
)


class Table(NamedTuple):
    path: Path
    heading: tuple[str, ...]
    values: dict[str, Any]


def find_table() -> Table | None:
    """In the nearest pyproject.toml that has one, up to the repository's top. Maybe misspelt."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if os.path.lexists(path := folder / "pyproject.toml"):
            try:
                tables = dict(_tables_meant_for_us(read_toml(path)))
            except UsageError as error:
                raise UsageError(f"Cannot read the settings in {path}. {error}") from None
            if tables:
                heading = next((each for each in tables if each != _HEADING), _HEADING)
                return Table(path, heading, tables[heading])
        if os.path.lexists(folder / ".git"):
            break
    return None


def _tables_meant_for_us(
    table: dict[str, Any], above: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    for key, value in table.items():
        heading = (*above, key)
        name = re.sub(r"^tools?|[\W_]", "", key.lower().strip())
        if heading == _HEADING:
            if not isinstance(value, dict):
                raise UsageError(f"{_TABLE} is {value!r}. Make it one table.")
            yield heading, value
        elif re.fullmatch(rf"mlconform[-_]({'|'.join(_TELLING_KEYS)})", key.replace("_", "-")):
            if above[:2] == ("tool", "pytest"):  # Our option, as if it were one of pytest's.
                yield heading, {}
        else:
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, dict):
                    if _looks_like_ours(name, inner, is_nested=len(heading) > len(_HEADING)):
                        yield heading, inner
                    yield from _tables_meant_for_us(inner, heading)


def _looks_like_ours(name: str, table: dict[str, Any], *, is_nested: bool) -> bool:
    is_short_for_it = len(name) >= 3 and _HEADING[1].startswith(name)
    if not is_short_for_it and not difflib.get_close_matches(name, [_HEADING[1]], cutoff=0.75):
        return False
    # A task runner's entry that is named after us has a command too.
    telling = [key for key in _TELLING_KEYS if key != "command" or not is_nested]
    return any(difflib.get_close_matches(key.lower(), telling, cutoff=0.8) for key in table)


def read_defaults(options: Mapping[str, Option], target: str | None) -> dict[str, Any]:
    """From the project's table, as they would be typed in the working directory."""
    if not (found := find_table()):
        return {}
    path, heading, table = found
    if heading != _HEADING:
        raise UsageError(
            f"{path} has settings under [{'.'.join(heading)}], where they would be ignored. "
            f"Put them under {_TABLE}."
        )
    try:
        for key in table.keys() - {"target", *options}:
            raise UsageError(unknown("key", key, ["target", *options]))
        defaults = {key: _typed(key, table[key], options.get(key), path.parent) for key in table}
    except UsageError as error:
        raise UsageError(f"In {_TABLE} of {path}: {error}") from None
    if "command" in defaults:
        if "target" in defaults:
            raise UsageError(f"{_TABLE} of {path} has a `target` and a `command`. Keep one.")
        table = defaults = defaults | {"target": defaults["command"], "folder": path.parent}
    if "target" not in defaults:
        return defaults
    if target is not None and _identity(target) != _identity(str(defaults["target"])):
        return {
            k: v for k, v in defaults.items() if k in options and not options[k].is_of_the_target
        }
    return defaults | {"name": table["target"]}


def _identity(target: str) -> object:
    source, _, attribute = target.rpartition(":")
    return (os.path.realpath(source), attribute) if source.endswith(".py") else target


def _typed(key: str, value: object, option: Option | None, folder: Path) -> object:
    kind = option and option.kind
    if kind is Kind.FLAG:
        if not isinstance(value, bool):
            raise UsageError(f"`{key}` is {value!r}. Make it true or false.")
        return value
    if kind is Kind.WORDS and isinstance(value, list) and all(isinstance(w, str) for w in value):
        return shlex.join(value)
    if option and option.is_repeated:
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"`{key}` is {value!r}. Make it a list of quoted names.")
        return [_from_here(folder, str(name)) for name in names] if kind is Kind.PATHS else names
    if kind is Kind.NUMBER:
        return str(value)
    if not isinstance(value, str) or not value or "\0" in value:
        hint = " For several adapters, name a list of them." if key == "target" else ""
        raise UsageError(f"`{key}` is {value!r}. Make it one quoted string.{hint}")
    is_path = kind is Kind.FILE or (not kind and value.rpartition(":")[0].endswith(".py"))
    return _from_here(folder, value) if is_path else value


def _from_here(folder: Path, path: str) -> str:
    return os.path.relpath(folder / os.path.expanduser(path))  # noqa: PTH111
