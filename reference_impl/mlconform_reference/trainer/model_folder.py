"""Take a folder for this process to write checkpoints in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mlconform_reference._files import lock_folder, remove_partial_files
from mlconform_reference.trainer.errors import CheckpointError


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_folder(folder))
        except BlockingIOError:
            raise CheckpointError(f"Another run is writing checkpoints to {folder}.") from None
        except OSError as error:
            reason = "it is a file" if folder.is_file() else error.strerror
            raise CheckpointError(f"Cannot write checkpoints to {folder}: {reason}.") from None
        for pattern in ("ckpt-*.npz", "params.yaml"):
            remove_partial_files(folder, pattern)
        yield
