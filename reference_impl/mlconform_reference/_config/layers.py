"""From a section's defaults, files and overrides to a checked config."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import to_json
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from mlconform_reference._config.section import Section

FORMAT = 1

_Section = TypeVar("_Section", bound=Section)
_KEY = r"[\w.]+\s*="
_FILE_SUFFIXES = (".yaml", ".yml", ".json")


class SettingsError(Exception):
    """Its message names the key or the file."""


class _Table(dict[str, Any]):
    """A setting whose default is an empty dict. Its keys are the user's."""


def _with_tables(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _with_tables(inner) for name, inner in value.items()} or _Table()


def load_layers(
    kind: type[_Section],
    files: Iterable[str | os.PathLike[str]],
    overrides: Iterable[str | Mapping[str, Any]],
) -> _Section:
    """Each file wins over the defaults and the files before it, and each override over all."""
    settings = _with_tables(defaults(kind))
    origins: dict[str, str] = {}
    layers = [(str(path), _read(Path(path))) for path in files]
    layers += [("the override", _parse_override(override)) for override in overrides]
    for origin, layer in layers:
        if not isinstance(layer, Mapping):
            raise SettingsError(f"{origin} holds {layer!r}, and not keys with values.")
        if (version := layer.get("format", FORMAT)) != FORMAT:
            raise SettingsError(
                f"{origin} has format {version!r}, and this version reads format {FORMAT}."
            )
        for key, value in layer.items():
            if key != "format":
                _assign(settings, str(key), value, origin, origins)
    try:
        # As JSON, since that is the only form in which a file can give a tuple, a path or an enum.
        return kind.model_validate_json(to_json(settings, fallback=repr))
    except ValidationError as error:
        raise SettingsError("\n".join(_problems(error, settings, origins))) from None


def defaults(kind: type[Section]) -> dict[str, Any]:
    try:
        return kind().model_dump(mode="json")
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise SettingsError(f"{kind.__name__} needs a valid default for {key}.") from None


def _read(path: Path) -> Any:
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise SettingsError(f"Cannot read the config {path}: {error.strerror}.") from None
    parsed = _parse(content, str(path))
    return {} if parsed is None else parsed


def _parse(content: str | bytes, origin: str) -> Any:
    # JSON first: YAML refuses the tabs that may indent it.
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except ValueError:
        pass
    try:
        return YAML(typ="safe", pure=True).load(content)
    except (YAMLError, ValueError) as error:
        raise SettingsError(f"{origin} is not valid YAML or JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("The YAML parser names the repeated key.")
    return unique


def _parse_override(override: str | Mapping[str, Any]) -> Any:
    if not isinstance(override, str):
        return override
    text = override.strip()
    if not text:
        return {}
    if os.path.isfile(text):  # noqa: PTH113 (Path raises for a name that is too long)
        return _read(Path(text))
    if re.match(_KEY, text):
        # A comma that no key follows is part of a value, as in a list of paths.
        pairs = (part.partition("=") for part in re.split(rf",\s*(?={_KEY})", text.rstrip(",")))
        return {key.strip(): parse_value(value.strip()) for key, _, value in pairs}
    if text.endswith(_FILE_SUFFIXES) and ": " not in text:
        return _read(Path(text))
    return _parse(text, "The override")


def parse_value(text: str) -> Any:
    try:
        value = _parse(text, "The override")
    except SettingsError:
        return text  # such as *.tfrecord, which YAML takes for an alias
    # A path keeps a "#" or a ": " that YAML would act on.
    is_plain_text = isinstance(value, str) and text[0] not in "'\""
    return text if is_plain_text or not text else value


def _assign(
    settings: dict[str, Any], key: str, value: Any, origin: str, origins: dict[str, str]
) -> None:
    parent = settings
    current: Any = settings
    for part in key.split("."):
        if not isinstance(current, _Table) and not (isinstance(current, dict) and part in current):
            raise SettingsError(_unknown_key(key, origin, settings))
        parent, current = current, current.get(part)
    if isinstance(parent, _Table) or not isinstance(current, dict):
        parent[part] = value
        origins[key] = origin
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            _assign(settings, f"{key}.{name}", inner, origin, origins)
    elif value is not None:  # None is a heading with all its lines commented out.
        keys = ", ".join(current) or "keys with values"
        raise SettingsError(f"{key} in {origin} is {value!r}, but it is a section: {keys}.")


def _keys(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{key}" for key in _keys(value))


def _unknown_key(key: str, origin: str, settings: Mapping[str, Any]) -> str:
    def likeness(candidate: str) -> float:
        # The last part counts most, so that a key in the wrong section is found.
        names = key.rpartition(".")[2], candidate.rpartition(".")[2]
        whole = difflib.SequenceMatcher(a=key, b=candidate).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, *names).ratio()

    nearest = max(_keys(settings), key=likeness)
    return f"Unknown key {key!r} in {origin}. The nearest valid key is {nearest!r}."


def _problems(
    error: ValidationError, settings: Mapping[str, Any], origins: Mapping[str, str]
) -> Iterator[str]:
    keys = set(_keys(settings))
    seen = set()
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        # What follows the key is an index, or one of the types of a union.
        while key and key not in keys:
            key = key.rpartition(".")[0]
        if key not in seen:
            seen.add(key)
            reason = problem["msg"].removeprefix("Value error, ")
            reason = reason[0].lower() + reason[1:]
            found = f" in {origins[key]} is {problem['input']!r}" if key in origins else ""
            yield f"{key or 'The config'}{found}: {reason}."
