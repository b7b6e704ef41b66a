"""The error for wrong settings, and excerpts that keep its message short."""

import reprlib
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 80, 80


class SettingsError(Exception):
    """Its message names the key or the file."""


def shortened(text: str, most: int = 120) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def excerpt(value: Any) -> str:
    try:
        return shortened(_BRIEF.repr(str(value) if isinstance(value, str) else value))
    except ValueError:  # Python prints no integer of thousands of digits.
        return "a huge number"
