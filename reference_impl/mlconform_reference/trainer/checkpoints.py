"""A folder of checkpoints: finding the newest that is whole, rotation, and the best one."""

import dataclasses
import itertools
import os
import re
import warnings
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mlconform_reference.trainer.checkpoint_file import (
    Checkpoint,
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from mlconform_reference.trainer.errors import CheckpointError, ConfigError


def list_checkpoints(folder: str | os.PathLike[str]) -> dict[int, Path]:
    """By step, oldest first."""
    matches = (re.fullmatch(r"ckpt-(\d+)\.npz", path.name) for path in Path(folder).glob("ckpt-*"))
    return dict(sorted((int(match[1]), Path(folder, match[0])) for match in matches if match))


def read_newest(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest that is whole, and the damaged files that were passed over for it."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in reversed(list_checkpoints(folder).values()):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedCheckpoint as error:
            damaged[path] = error
            continue
        except CheckpointError:
            if os.path.lexists(path):
                raise
            return read_newest(folder)  # A trainer beside this process has rotated it out.
        for problem in damaged.values():
            warnings.warn(f"{problem} Using {path.name} instead.", stacklevel=2)
        return checkpoint, list(damaged)
    if damaged:
        raise CheckpointError(
            f"{next(iter(damaged.values()))} There is no whole checkpoint to fall back to. "
            "To start again, move the damaged files away or use another folder."
        )
    return None, []


def set_aside(damaged: Collection[Path]) -> None:
    """Keep them for a post-mortem, under names that rotation neither counts nor removes."""
    for path in damaged:
        names = (
            path.with_name(f"{path.name}.damaged{number or ''}") for number in itertools.count()
        )
        path.rename(next(name for name in names if not name.exists()))


def save(checkpoint: Checkpoint, folder: Path, keep: int | None) -> None:
    write_checkpoint(checkpoint, folder / f"ckpt-{checkpoint.step}.npz")
    for path in list(list_checkpoints(folder).values())[: -keep if keep else 0]:
        path.unlink(missing_ok=True)


class Saver:
    """In the background it writes one at a time, so a slow disk holds training back in the end."""

    def __init__(self, folder: Path, keep: int | None, *, in_background: bool) -> None:
        self._folder = folder
        self._keep = keep
        self._writer = ThreadPoolExecutor(1, "checkpoint") if in_background else None
        self._pending: Future[None] | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        """`checkpoint` must not share memory with the variables."""
        self.wait()
        if self._writer:
            self._pending = self._writer.submit(save, checkpoint, self._folder, self._keep)
        else:
            save(checkpoint, self._folder, self._keep)

    def wait(self) -> None:
        """Raise the error of the last save, if it had one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        if self._writer:
            self._writer.shutdown()
        self.wait()


class Best:
    """A folder with one checkpoint, which holds the metrics that a better one must beat."""

    def __init__(
        self, folder: Path, metric: str, evaluated_on: Mapping[str, Any], *, higher: bool
    ) -> None:
        self._evaluated_on = evaluated_on
        self._folder = folder
        self._metric = metric
        self._sign = 1 if higher else -1
        stored = filter(None, map(self._stored_metrics, list_checkpoints(folder).values()))
        self._metrics = max(stored, key=self._score, default=None)

    def is_beaten_by(self, metrics: Mapping[str, float]) -> bool:
        if self._metric not in metrics:
            raise ConfigError(
                f"trainer.best_checkpoint_eval_metric is {self._metric!r}, which this task does "
                f"not report. Choose from {', '.join(metrics)}."
            )
        if self._metrics is None:
            return True
        if self._metrics["examples"] != metrics["examples"]:
            raise ConfigError(
                f"The best checkpoint in {self._folder} was chosen on {self._metrics['examples']} "
                f"examples, and this evaluation has {metrics['examples']}, so their scores cannot "
                "be compared. Choose another trainer.best_checkpoint_export_subdir."
            )
        return self._score(metrics) > self._score(self._metrics)

    def replace(self, checkpoint: Checkpoint, metrics: Mapping[str, float]) -> None:
        path = self._folder / f"ckpt-{checkpoint.step}.npz"
        best = dataclasses.replace(checkpoint, metrics=metrics, evaluated_on=self._evaluated_on)
        write_checkpoint(best, path)
        self._metrics = metrics
        for other in set(list_checkpoints(self._folder).values()) - {path}:
            other.unlink(missing_ok=True)

    def _score(self, metrics: Mapping[str, float]) -> float:
        return self._sign * metrics[self._metric]

    def _stored_metrics(self, path: Path) -> Mapping[str, float] | None:
        try:
            best = read_checkpoint(path)
        except DamagedCheckpoint as error:
            warnings.warn(
                f"{error} The next evaluation chooses a new best checkpoint.", stacklevel=2
            )
            set_aside([path])
            return None
        if self._metric not in best.metrics:
            raise ConfigError(
                f"{path} was not saved as the best by {self._metric}, and would be replaced. "
                "Choose another trainer.best_checkpoint_export_subdir."
            )
        for name, value in self._evaluated_on.items():
            if (before := best.evaluated_on.get(name, value)) != value:
                raise ConfigError(
                    f"{path} was chosen as the best when {name} was {before!r}. It is {value!r} in "
                    "this run, so the scores cannot be compared. Choose another "
                    "trainer.best_checkpoint_export_subdir."
                )
        return best.metrics
