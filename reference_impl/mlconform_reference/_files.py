"""Write a file so that it is either complete or not there, in a folder with one writer."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

_held_locks: set[IO[str]] = set()


def _close_inherited_locks() -> None:
    """A forked worker, such as a DataLoader's, must not keep a dead parent's folder locked."""
    while _held_locks:
        _held_locks.pop().close()


os.register_at_fork(after_in_child=_close_inherited_locks)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Give `path` its new content only when the block ends well, and that is on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def lock_folder(folder: Path, refusal: type[Exception], advice: str = "") -> Iterator[None]:
    """Make it if need be. Raise `refusal` if that fails, with `advice` if another run has it.

    The kernel drops the lock when the process ends, so a kill leaves none behind.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise refusal(f"Cannot write to {folder}: {reason}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal(f"Another run is writing to {folder}. {advice}".strip()) from None
        except OSError:
            pass  # Some network file systems have no locks.
        _held_locks.add(lock)
        try:
            yield
        finally:
            if lock in _held_locks:
                _held_locks.remove(lock)
                # A child that was forked a moment ago may not have closed its copy yet.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Remove what killed writers of `pattern` left. Call it only while nobody else writes."""
    for partial in folder.glob(f".{pattern}.*.partial"):
        partial.unlink(missing_ok=True)
