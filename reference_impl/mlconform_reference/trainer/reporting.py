"""TensorBoard events, and a progress bar with a line per report."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import tensorflow as tf
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

# What tf.summary.scalar writes. That function needs the tensorboard package, and this does not.
_SCALAR = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})


class Reporter:
    def __init__(self, folder: Path | None, *, shown: bool) -> None:
        """Without a folder it writes no events."""
        self._folder = folder
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bars = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not (shown and self._console.is_terminal),
        )

    def __enter__(self) -> Self:
        self._bars.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.__exit__(None, None, None)
        for writer in self._writers.values():
            writer.close()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def advance(self, what: str, done: int, total: int | None = None) -> None:
        for bar in self._bars.tasks:
            if bar.description == what:
                self._bars.update(bar.id, completed=done)
                return
        self._bars.add_task(what, total=total, completed=done)

    def scalars(self, run: str, step: int, values: Mapping[str, float]) -> None:
        shown = (
            f"{name} {value if isinstance(value, int) else format(value, '.5g')}"
            for name, value in values.items()
        )
        self.say(f"{run} | step {step} | {' | '.join(shown)}")
        if self._folder is None:
            return
        try:
            if run not in self._writers:
                self._writers[run] = tf.summary.create_file_writer(str(self._folder / run))
            with self._writers[run].as_default():
                for name, value in values.items():
                    tf.summary.write(name, float(value), step, metadata=_SCALAR)
            self._writers[run].flush()
        except tf.errors.OpError as error:
            # Such as in a read-only folder, whose checkpoints can still be evaluated.
            warnings.warn(f"No more events are written: {error.message}", stacklevel=2)
            self._folder = None
            self._writers.clear()
