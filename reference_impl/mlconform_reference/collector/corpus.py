"""A folder of LLVM modules, in MLGO's format."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mlconform_reference.collector.errors import CollectorError

DESCRIPTION = "corpus_description.json"
# What MLGO's extraction tool writes where the user must fill in a command.
_UNSPECIFIED = ["<UNSPECIFIED>"]


class Module(NamedTuple):
    name: str
    size: int


class LoadedModule(NamedTuple):
    """All that a job needs, so that its machine need not see the corpus."""

    name: str
    bitcode: bytes
    arguments: tuple[str, ...]
    thinlto_index: bytes | None = None


class Corpus:
    """A module that cannot be read fails in the rounds that sample it, and not here."""

    def __init__(
        self, folder: str | os.PathLike[str], *, keep: Callable[[str], object] | None = None
    ) -> None:
        self.folder = Path(folder).absolute()
        description = read_description(self.folder / DESCRIPTION)
        self._has_thinlto = description.get("has_thinlto", False)
        self._override = tuple(description.get("global_command_override", ()))
        self._arguments_read: dict[str, tuple[str, ...]] = {}
        names = [name for name in description["modules"] if keep is None or keep(name)]
        if not names:
            which = "that `keep` accepts" if description["modules"] else "at all"
            raise CollectorError(f"{self.folder / DESCRIPTION} lists no module {which}.")
        modules = (Module(name, self._size(name)) for name in names)
        self.modules = tuple(sorted(modules, key=lambda module: module.size))
        """From the smallest to the largest."""

    def load(self, name: str) -> LoadedModule:
        bitcode = self._read(name, ".bc")
        index = self._read(name, ".thinlto.bc") if self._has_thinlto else None
        return LoadedModule(name, bitcode, self._override or self._arguments(name), index)

    def _arguments(self, name: str) -> tuple[str, ...]:
        if known := self._arguments_read.get(name):
            return known
        arguments = os.fsdecode(self._read(name, ".cmd")).rstrip("\0").split("\0")
        if arguments[0] != "-cc1":
            raise CollectorError(
                f"{self.folder}/{name}.cmd does not start with -cc1. It must hold the arguments "
                "of clang's front end, with a NUL between them."
            )
        # Interned, since most words are the same in every module.
        return self._arguments_read.setdefault(name, tuple(map(sys.intern, arguments)))

    def _read(self, name: str, suffix: str) -> bytes:
        path = f"{self.folder}/{name}{suffix}"
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib doubles the time)
                return file.readall()
        except OSError as error:
            raise CollectorError(f"Cannot read {path}: {error.strerror}.") from None

    def _size(self, name: str) -> int:
        try:
            return Path(f"{self.folder}/{name}.bc").stat().st_size
        except OSError:
            return 0


def read_description(path: Path) -> dict[str, Any]:
    try:
        description: dict[str, Any] = json.loads(path.read_bytes())
    except OSError as error:
        raise CollectorError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise CollectorError(f"{path} is not valid JSON: {error}.") from None
    if objection := _objection(description):
        raise CollectorError(f"{path} is not a corpus description: {objection}.")
    return description


def _objection(description: object) -> str | None:
    if not isinstance(description, dict):
        return 'it must be an object such as {"modules": ["a"], "has_thinlto": false}'
    if not _is_list_of_words(description.get("modules")):
        return '"modules" must be a list of names'
    seen = set()
    for name in description["modules"]:
        if name in seen:
            return f"it lists the module {name!r} twice"
        seen.add(name)
    if not isinstance(description.get("has_thinlto", False), bool):
        return '"has_thinlto" must be true or false'
    override = description.get("global_command_override", [])
    if not _is_list_of_words(override) or override == _UNSPECIFIED:
        return '"global_command_override" must be filled in with a list of arguments'
    return None


def _is_list_of_words(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(word, str) and word and "\0" not in word for word in value
    )
