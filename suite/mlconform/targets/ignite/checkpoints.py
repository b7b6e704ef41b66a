"""Saving with `Checkpoint`, and resuming from what it wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite.handlers import Checkpoint, DiskSaver


def by_iteration(folder: Path) -> dict[int, Path]:
    """Ignite does not look for checkpoints. Its user reads the iteration in the file's name."""
    paths = folder.glob("checkpoint_*.pt")
    return {int(path.stem.removeprefix("checkpoint_")): path for path in paths}


def resume(objects: Mapping[str, Any], folder: Path) -> None:
    if saved := by_iteration(folder):
        Checkpoint.load_objects(objects, str(saved[max(saved)]))


def resumed_saver(objects: Mapping[str, Any], folder: Path, keep: int | None = 1) -> Any:
    """Load the newest checkpoint, if there is one, and return the handler that saves the next."""
    disk = DiskSaver(folder, require_empty=False)
    # Without its own state, it would not know which files an earlier run left to rotate.
    saver = Checkpoint(dict(objects), disk, n_saved=keep, include_self=True)
    resume({**objects, "checkpointer": saver}, folder)
    return saver
