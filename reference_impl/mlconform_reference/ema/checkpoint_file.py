"""The checkpoint format: one `torch.save` of tensors and plain values, with a version."""

import io
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from mlconform_reference._atomic_files import atomic_write

FORMAT = 2
MAIN_FILE = "runner.pt"
"""In the folder that is a sharded model's checkpoint."""
_NEW_IN_FORMAT_2: Mapping[str, Any] = {
    **dict.fromkeys(("data", "progress", "shards")),
    **dict.fromkeys(("ranks", "optimized"), ()),
}
_KEYS = {"epoch", "step", "model", "optimizer", "hooks", "random", *_NEW_IN_FORMAT_2}
_ARRAY = "numpy.ndarray"


class CheckpointError(Exception):
    """A checkpoint is missing, damaged, or not for this run. The message names the file."""


def write(path: str | os.PathLike[str], content: Mapping[str, Any]) -> None:
    with atomic_write(Path(path)) as file:
        _save({"format": FORMAT, "shards": None, **content}, file)
        file.flush()
        # Found now, not at the resume, when the older checkpoints are gone.
        _refuse_unsafe(file.name, f"Cannot write {os.fspath(path)}")


def refuse_unloadable(state: object) -> None:
    """Raise now what `write` would raise after an epoch."""
    _save(state, file := io.BytesIO())
    file.seek(0)
    _refuse_unsafe(file, "Cannot checkpoint the state of the data")


def _save(content: object, file: BinaryIO) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # Closing the archive after a failed write, as on a full disk, trips an assertion.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def _refuse_unsafe(file: str | BinaryIO, heading: str) -> None:
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise CheckpointError(
            f"{heading}: it holds {', '.join(unsafe)}, which cannot be loaded with "
            "weights_only=True. Keep state in tensors and plain Python values."
        )


def without_numpy(value: Any) -> Any:
    """`weights_only=True` loads no NumPy value, and the states of generators are full of them."""
    if isinstance(value, np.ndarray | np.generic):
        return {_ARRAY: (value.tolist(), value.dtype.str, value.shape, np.isscalar(value))}
    return _mapped(without_numpy, value)


def with_numpy(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        items, dtype, shape, is_scalar = value[_ARRAY]
        array = np.array(items, dtype).reshape(shape)
        return array[()] if is_scalar else array
    return _mapped(with_numpy, value)


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: function(each) for key, each in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The content. A `ValueError` in the block becomes a `CheckpointError` about this file."""
    try:
        yield _read(Path(path))
    except ValueError as error:
        raise CheckpointError(f"Cannot use the checkpoint {os.fspath(path)}. {error}") from error


def _read(path: Path) -> dict[str, Any]:
    try:
        file = (path / MAIN_FILE if (path / MAIN_FILE).exists() else path).open("rb")
    except OSError as error:
        raise ValueError(error.strerror) from error
    try:
        with file:
            _verify(file)
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Damage shows as a dozen kinds of exception.
        raise ValueError(f"It is damaged, or is not a checkpoint: {error}") from error
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError("It was not written by this Runner")
    if content["format"] == 1:
        content |= _NEW_IN_FORMAT_2
    elif content["format"] != FORMAT:
        raise ValueError(
            f"It has format {content['format']!r}, and this version reads formats 1 to {FORMAT}. "
            "If a newer mlconform wrote it, upgrade."
        )
    if missing := sorted(_KEYS - content.keys()):
        raise ValueError(f"It was not written by this Runner: it has no {', '.join(missing)}")
    return content


def _verify(file: BinaryIO) -> None:
    """torch.load looks at no checksum, and trusts fields of the directory that none covers."""
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            # torch leaves the tensor of an entry that is marked as a folder uninitialised.
            if entry.external_attr & 0x10 or entry.is_dir():
                raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
            if entry.compress_type == zipfile.ZIP_STORED and entry.file_size != entry.compress_size:
                raise zipfile.BadZipFile(f"{entry.filename} has inconsistent sizes")
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
