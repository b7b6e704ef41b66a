"""Take a folder for this process to write checkpoints in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlconform_reference._files import lock_folder, remove_partial_files
from mlconform_reference.trainer.errors import CheckpointError


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with lock_folder(folder, CheckpointError):
        for pattern in ("ckpt-*.npz", "params.yaml"):
            remove_partial_files(folder, pattern)
        yield
