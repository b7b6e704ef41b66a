"""The files of an artifact, which later checks need as they were."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path


def files_of(artifact: Path) -> list[Path]:
    return sorted(path for path in [artifact, *artifact.rglob("*")] if path.is_file())


def size_of(artifact: Path) -> int:
    return sum(file.stat().st_size for file in files_of(artifact))


@contextlib.contextmanager
def set_aside(path: Path, spare_folder: Path) -> Iterator[None]:
    """The block may put something else in its place. Writing into a mapped file would crash."""
    original = shutil.move(path, spare_folder / "original")
    try:
        yield
    finally:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        shutil.move(original, path)
