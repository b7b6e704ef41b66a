"""How far one gate is open, for one epoch of one iterator."""

from queue import SimpleQueue

from mlconform_reference.pipeline.background import Background, take
from mlconform_reference.pipeline.rows import Rows


class Window:
    def __init__(self, background: Background, rows_per_batch: int, batches: int) -> None:
        self.rows_per_batch = rows_per_batch
        self.released = 0
        """The batches that the consumer may take in this epoch, those taken included."""
        self.waiting = False
        """Whether a row stands at the gate."""
        self._grants: SimpleQueue[int] = background.queue()
        self._credit = 0
        self.release(batches)

    def release(self, batches: int) -> None:
        self.released += batches
        self.add_rows(batches * self.rows_per_batch)

    def add_rows(self, rows: int) -> None:
        self._grants.put(rows)

    def admit(self, rows: Rows) -> Rows:
        # Under a repeat, the last pass's short batch may have left a debt in the queue.
        while not self._grants.empty():
            self._credit += take(self._grants)
        for row in rows:
            while self._credit <= 0:
                self.waiting = True
                self._credit += take(self._grants)
                self.waiting = False
            self._credit -= 1
            yield row
