"""The checkpoint format: one `torch.save` of tensors and plain values, with a version."""

import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mlconform_reference._files import atomic_write

FORMAT = 1
_KEYS = {"epoch", "step", "model", "optimizer", "hooks", "random"}


class CheckpointError(Exception):
    """A checkpoint is missing, damaged, or not for this run. The message names the file."""


def write(path: str | os.PathLike[str], content: Mapping[str, Any]) -> None:
    with atomic_write(Path(path)) as file:
        torch.save({"format": FORMAT, **content}, file)
        file.flush()
        # Found now, not at the resume, when the older checkpoints are gone.
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise CheckpointError(
                f"Cannot write {os.fspath(path)}: it holds {', '.join(unsafe)}, which cannot be "
                "loaded with weights_only=True. Keep state in tensors and plain Python values."
            )


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Mapping[str, Any]]:
    """The content. A `ValueError` in the block becomes a `CheckpointError` about this file."""
    try:
        yield _read(Path(path))
    except ValueError as error:
        raise CheckpointError(f"Cannot use the checkpoint {os.fspath(path)}. {error}") from error


def _read(path: Path) -> Mapping[str, Any]:
    try:
        # torch.load does not look at the checksums that torch.save writes.
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ValueError(error.strerror or str(error)) from error
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"It is damaged, or no checkpoint: {error}") from error
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError("It was not written by this Runner")
    if content["format"] != FORMAT:
        raise ValueError(
            f"It has format {content['format']!r}, and this version reads format {FORMAT}. "
            "If a newer mlconform wrote it, upgrade."
        )
    if missing := sorted(_KEYS - content.keys()):
        raise ValueError(f"It was not written by this Runner: it has no {', '.join(missing)}")
    return content
