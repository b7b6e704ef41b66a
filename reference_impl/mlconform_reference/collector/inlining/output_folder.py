"""Where the command keeps its rounds, its stats and its best trajectories."""

import contextlib
import re
from pathlib import Path
from typing import Self

from mlconform_reference._files import lock_folder, remove_partial_files
from mlconform_reference.collector.best import BestTrajectories
from mlconform_reference.collector.errors import CollectorError
from mlconform_reference.collector.stats import RewardStats
from mlconform_reference.collector.tfrecords import write_tfrecords


class OutputFolder:
    """It goes on from what is there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stats_file, self._best_file = folder / "stats.json", folder / "best.json"

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_folder(self._folder))
            except BlockingIOError:
                raise CollectorError(f"Another run is writing to {self._folder}.") from None
            except OSError as error:
                raise CollectorError(f"Cannot write to {self._folder}: {error.strerror}.") from None
            for pattern in ("round-*.tfrecord", self._stats_file.name, self._best_file.name):
                remove_partial_files(self._folder, pattern)
            stats, best = self._stats_file, self._best_file
            self.stats = RewardStats.load(stats) if stats.exists() else RewardStats()
            self.best = BestTrajectories.load(best) if best.exists() else BestTrajectories()
            matches = (
                re.fullmatch(r"round-(\d+)\.tfrecord", p.name) for p in self._folder.iterdir()
            )
            self.next_round = 1 + max((int(match[1]) for match in matches if match), default=0)
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def save(self, examples: list[bytes]) -> Path:
        """The trajectories first: after a kill, the stats may lag behind them by one round."""
        path = self._folder / f"round-{self.next_round:05}.tfrecord"
        write_tfrecords(path, examples)
        self.best.save(self._best_file)
        self.stats.save(self._stats_file)
        self.next_round += 1
        return path
