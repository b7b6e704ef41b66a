"""The JSON files of stats and of best trajectories: an entry per module and key."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mlconform_reference._files import atomic_write
from mlconform_reference.collector.errors import CollectorError

_FORMAT = 1
_Entry = TypeVar("_Entry")


def save(path: str | os.PathLike[str], kind: str, table: Mapping[str, Mapping[str, Any]]) -> None:
    modules = {
        name: {key: entry._asdict() for key, entry in entries.items()}
        for name, entries in table.items()
    }
    text = json.dumps({"format": _FORMAT, "kind": kind, "modules": modules}, allow_nan=False)
    try:
        with atomic_write(Path(path)) as file:
            file.write(text.encode())
    except OSError as error:
        raise CollectorError(f"Cannot write {path}: {error.strerror}.") from None


def load(
    path: str | os.PathLike[str], kind: str, entry: Callable[[Mapping[str, Any]], _Entry]
) -> dict[str, dict[str, _Entry]]:
    try:
        document = json.loads(Path(path).read_bytes())
        if document["format"] != _FORMAT:
            raise CollectorError(
                f"{path} has format {document['format']!r}, and this version reads format "
                f"{_FORMAT}. Upgrade mlconform."
            )
        if document["kind"] != kind:
            raise CollectorError(f"{path} holds {document['kind']}, and not {kind}.")
        return {
            name: {key: entry(fields) for key, fields in entries.items()}
            for name, entries in document["modules"].items()
        }
    except OSError as error:
        raise CollectorError(f"Cannot read {path}: {error.strerror}.") from None
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CollectorError(f"{path} is damaged, or is not a file of {kind}: {reason}.") from None


def as_cost(value: Any) -> float:
    """A score against a baseline below 0 would reward the higher cost."""
    if isinstance(value, str | bytes) or not 0 <= (cost := float(value)) < math.inf:
        raise ValueError(f"the cost {value!r} is not a finite number of 0 or more")
    return cost
