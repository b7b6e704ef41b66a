"""How a setting is typed: on a command line, in pyproject.toml, or as a keyword argument."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    FLAG = auto()
    NAMES = auto()
    FILE = auto()
    PATHS = auto()
    NUMBER = auto()
    WORDS = auto()
    """One string that is split as a shell would, or in pyproject.toml a list."""


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    help: str
    metavar: str = "FILE"
    parse: Callable[[str], object] = str
    """From what was typed to the setting's value. It raises `UsageError`."""
    is_of_the_target: bool = False
    """Whether its value in pyproject.toml would be wrong for another target."""
    is_for_a_command: bool = False
    bare_value: str | None = None
    """What it means without a value, if it may have none."""

    @property
    def is_repeated(self) -> bool:
        return self.kind in (Kind.NAMES, Kind.PATHS)

    def argparse_arguments(self) -> dict[str, Any]:
        """No `type`: pytest's parser would refuse a value with status 4, and ours is 2."""
        if self.kind is Kind.FLAG:
            return {"action": "store_true", "help": self.help}
        arguments: dict[str, Any] = {"metavar": self.metavar, "help": self.help}
        if self.is_repeated:
            arguments |= {"action": "append", "help": f"{self.help}; may be repeated"}
        if self.bare_value:
            arguments |= {"nargs": "?", "const": self.bare_value}
        return arguments

    def value_of(self, typed: Any) -> object:
        if self.kind is Kind.FLAG:
            return bool(typed)
        return tuple(map(self.parse, typed)) if self.is_repeated else self.parse(typed)
