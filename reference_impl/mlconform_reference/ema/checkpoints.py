"""A folder of checkpoints, one per epoch and perhaps some in between."""

import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from mlconform_reference._atomic_files import remove_partial_files
from mlconform_reference._folder_lock import lock_folder
from mlconform_reference.ema import checkpoint_file, sharded_files, termination
from mlconform_reference.ema.checkpoint_file import MAIN_FILE, CheckpointError
from mlconform_reference.ema.hook import Hook, Priority
from mlconform_reference.ema.runner import Runner
from mlconform_reference.ema.schedules import checked_count

_NAME = re.compile(r"epoch_(\d+)(?:_step_(\d+))?(\.pt)?")
_IF_LOCKED = (
    "Stop it, or choose another folder. If these are ranks of one run, give each Runner the model "
    "inside DistributedDataParallel."
)


def _in_order(folder: Path) -> list[tuple[tuple[int, int], Path]]:
    """Each whole checkpoint, with its finished epochs and, within an epoch, its step."""
    found = ((_NAME.fullmatch(path.name), path) for path in folder.glob("epoch_*"))
    return sorted(
        ((int(match[1]), int(match[2] or 0)), path)
        for match, path in found
        if match and (match[3] or (path / MAIN_FILE).exists())
    )


def latest_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """The newest checkpoint that a `CheckpointHook` left in `folder`, if any."""
    return next((path for _, path in reversed(_in_order(Path(folder)))), None)


def load_weights(path: str | os.PathLike[str], ema: str | None = "ema") -> dict[str, torch.Tensor]:
    """A checkpoint's average by its hook's name, or with `ema=None` its live weights.

    They are whole and on the CPU, however they were sharded. It needs no process group.
    """
    with checkpoint_file.opened(path) as checkpoint:
        weights = checkpoint["model"]
        if ema is not None:
            state = checkpoint["hooks"].get(ema, {})
            if "average" not in state:
                raise ValueError(
                    f"It has no average named {ema!r}. To load the live weights, pass ema=None."
                )
            if not state["updates"]:
                raise ValueError(
                    "Its average was never updated. To load the live weights, pass ema=None."
                )
            weights = state["average"]
        return dict(sharded_files.filled(Path(path), checkpoint["shards"], weights))


class CheckpointHook(Hook):
    """Writes `folder/epoch_N.pt` after each epoch, or the folder `epoch_N` for a sharded model.

    Args:
        keep: How many of the newest to keep. None keeps all.
        every: Also save after every so many steps, as `epoch_N_step_M`.
        in_background: Go on training as soon as the state is copied.
        on_sigterm: At SIGTERM to any rank, save after the next step and exit with status 143.
    """

    priority = Priority.CHECKPOINT
    saves_checkpoints = True
    saves_for_all = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        every: int | None = None,
        in_background: bool = False,
        on_sigterm: bool = True,
    ) -> None:
        self._folder = Path(folder)
        self._keep = None if keep is None else checked_count(keep, "keep", least=1)
        self._every = None if every is None else checked_count(every, "every", least=1)
        self._in_background = in_background
        self._on_sigterm = on_sigterm
        self._sigterm = threading.Event()
        self._step = 0

    @contextmanager
    def around_run(self, runner: Runner) -> Iterator[None]:
        with ExitStack() as stack:
            if self._on_sigterm:
                self._sigterm = stack.enter_context(termination.noting_sigterm())
            if runner.rank == 0:
                stack.enter_context(lock_folder(self._folder, CheckpointError, _IF_LOCKED))
                self._remove_unfinished_saves()
            yield

    def _remove_unfinished_saves(self) -> None:
        remove_partial_files(self._folder, "epoch_*.pt")
        for folder in {shards.parent for shards in self._folder.glob("epoch_*/shards-*")}:
            if _NAME.fullmatch(folder.name) and not (folder / MAIN_FILE).exists():
                shutil.rmtree(folder)

    def before_epoch(self, runner: Runner) -> None:
        self._step = runner.step
        for place, path in _in_order(self._folder)[-1:]:
            if place > (runner.epoch, runner.step):
                raise CheckpointError(
                    f"{path} is ahead of this run, so further training would overwrite it. Resume "
                    "from it, move it away, or choose another folder."
                )

    def after_batch(self, runner: Runner) -> None:
        has_stepped, self._step = runner.step > self._step, runner.step
        # After the last batch the epoch's own save follows, but only after validation.
        is_due = self._every and runner.step % self._every == 0 and not runner.is_last_batch
        if has_stepped and (is_due or self._sigterm.is_set()):
            self._save(runner, f"epoch_{runner.epoch}_step_{runner.step}")

    def after_epoch(self, runner: Runner) -> None:
        self._save(runner, f"epoch_{runner.epoch}")

    def _save(self, runner: Runner, name: str) -> None:
        is_the_last = self._sigterm.is_set()
        path = self._folder / (name if runner.is_sharded else f"{name}.pt")
        runner.save_for_all(path, self._in_background and not is_the_last, then=self._rotate)
        if is_the_last:
            raise SystemExit(termination.STATUS)

    def _rotate(self) -> None:
        for _, path in _in_order(self._folder)[: -self._keep] if self._keep else ():
            # That file first, so that a kill leaves nothing which looks whole.
            (path / MAIN_FILE if path.is_dir() else path).unlink()
            shutil.rmtree(path, ignore_errors=True)
