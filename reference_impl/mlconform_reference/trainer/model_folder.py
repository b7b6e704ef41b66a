"""Take a folder for this process to write checkpoints in."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlconform_reference._files import remove_partial_files
from mlconform_reference.trainer.errors import CheckpointError


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The kernel drops the lock when the process ends, so a kill leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise CheckpointError(f"Cannot write checkpoints to {folder}: {reason}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another run is writing checkpoints to {folder}.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        for pattern in ("ckpt-*.npz", "params.yaml"):
            remove_partial_files(folder, pattern)
        yield
