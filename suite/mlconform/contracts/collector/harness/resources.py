"""What this process and its descendants hold."""

import contextlib
import gc
import os
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Self

import psutil

MEMORY_UNIT = 2 << 20


def temporary_entries() -> set[Path]:
    return set(Path(tempfile.gettempdir()).iterdir())


class Counts:
    """At this moment."""

    def __init__(self) -> None:
        gc.collect()
        me = psutil.Process()
        self._processes = [me, *me.children(recursive=True)]
        self._counts: Counter[str] = Counter()

    def beyond(self, earlier: Self) -> dict[str, int]:
        return self._counts - earlier._counts


class Memory(Counts):
    def __init__(self) -> None:
        super().__init__()
        resident = 0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
        self._counts["blocks of 2 MiB in memory"] = resident // MEMORY_UNIT


class Holdings(Counts):
    """Of the temporary files, only those outside `older` count."""

    def __init__(self, older: Collection[Path]) -> None:
        super().__init__()
        for process in self._processes:
            self._counts["processes"] += 1  # A zombie too, which holds its ID.
            with contextlib.suppress(psutil.Error):
                self._counts["threads"] += process.num_threads()
                self._counts["descriptors"] += process.num_fds()
        self._files = temporary_entries().difference(older)
        for top in list(self._files):
            for folder, folders, files in os.walk(top):
                self._files.update(Path(folder, name) for name in folders + files)

    def beyond(self, earlier: Self) -> dict[str, int]:
        return {**super().beyond(earlier), "temporary files": len(self._files - earlier._files)}
