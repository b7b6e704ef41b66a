"""Write a report so that an earlier one survives a failure."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from mlconform.errors import UsageError


def writable(name: str, taken: Iterable[tuple[str | Path, str]] = ()) -> Path:
    """Find out now, not after the work. `taken` has other files in play, and what each is."""
    path = Path(name).expanduser().resolve()
    clashes = (what for other, what in taken if Path(other).expanduser().resolve() == path)
    problem = None
    try:
        if path.is_dir() or name.endswith("/"):
            problem = "it is a folder"
        elif clash := next(clashes, None):
            problem = f"it is {clash}"
        elif path.exists() and not path.is_file():
            problem = "it is not an ordinary file"
        elif not path.parent.is_dir():
            problem = f"there is no folder {path.parent}"
        else:
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        problem = error.strerror
    if problem:
        raise UsageError(f"Cannot write the report to {name!r}: {problem}. Choose another path.")
    return path


def replace_file(path: Path, text: str) -> None:
    partial = path.with_name(f".mlconform-{os.getpid()}.partial")
    try:
        partial.write_bytes(text.encode(errors="backslashreplace"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
