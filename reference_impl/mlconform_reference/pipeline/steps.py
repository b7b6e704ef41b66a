"""The operators that choose, reorder and group rows."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from mlconform_reference.pipeline.background import Background
from mlconform_reference.pipeline.errors import BadRow
from mlconform_reference.pipeline.operator import Operator, Pass, Step
from mlconform_reference.pipeline.randomness import generator_for, per_thread
from mlconform_reference.pipeline.rows import Cursor, Row, Rows, stacked


class Filter(Step):
    name = "filter"

    def __init__(
        self, upstream: Operator, predicate: Callable[..., object], inputs: tuple[str, ...] | None
    ) -> None:
        super().__init__(upstream)
        self._predicate = predicate
        self._inputs = inputs

    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        positions = self.positions_of(self._inputs or self.columns())
        current = per_thread.row
        for row in self.upstream.rows(run, after):
            cursor, number, values = row
            current.key = (run.key, self.number, cursor)
            try:
                answer = self._predicate(*[values[at] for at in positions])
                if answer is None:
                    raise BadRow("The predicate returned None. Return True or False.")
                keep = bool(answer)
            except BaseException as error:
                raise self.failure(number, error) from error
            if keep:
                yield row
            else:
                self.refund(run, 1)

    def size(self) -> int:
        background = Background()
        try:
            return sum(
                1
                for _ in self.rows(
                    Pass(("size",), background, {}, {}, rows_ahead=0, counting=True), None
                )
            )
        finally:
            background.stop()
            per_thread.row.key = None

    def signature(self) -> str:
        return "filter"


class Shuffle(Step):
    """Its cursor counts its output, and a restore replays the pass: no buffer is saved."""

    name = "shuffle"

    def __init__(self, upstream: Operator, buffer_size: int) -> None:
        super().__init__(upstream)
        self._buffer_size = buffer_size
        self.cursor_length = 1

    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        counted = enumerate(self._shuffled(run), 1)
        return self.replayed((((taken,), row[1], row[2]) for taken, row in counted), after)

    def _shuffled(self, run: Pass) -> Iterator[Row]:
        generator = generator_for((run.key, self.number))
        rows = self.upstream.rows(run, None)
        buffer = list(itertools.islice(rows, self._buffer_size))
        blocks = (generator.integers(self._buffer_size, size=256) for _ in itertools.count())
        slots = itertools.chain.from_iterable(block.tolist() for block in blocks)
        for row, slot in zip(rows, slots, strict=False):
            yield buffer[slot]
            buffer[slot] = row
        for slot in generator.permutation(len(buffer)):
            yield buffer[slot]

    def signature(self) -> str:
        # Its cursor counts batches, if they are what it shuffles.
        batches = [step.outline() for step in self.lineage() if isinstance(step, Batch)]
        return " of ".join([f"shuffle({self._buffer_size})", *reversed(batches)])


class Batch(Step):
    name = "batch"

    def __init__(self, upstream: Operator, batch_size: int, drop_remainder: bool) -> None:
        super().__init__(upstream)
        self._batch_size = batch_size
        self._drop_remainder = drop_remainder
        self.rows_per_item *= batch_size

    def outline(self) -> str:
        return f"batch({self._batch_size}, {self._drop_remainder})"

    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        columns = self.columns()
        rows = self.upstream.rows(run, after)
        while group := list(itertools.islice(rows, self._batch_size)):
            if len(group) < self._batch_size:
                # Square the account, so that under a repeat the next window starts on a batch.
                self.refund(run, len(group) - (0 if self._drop_remainder else self._batch_size))
                if self._drop_remainder:
                    return
            try:
                values = stacked(group, columns)
            except Exception as error:
                raise self.failure(group[0][1], error) from error
            yield group[-1][0], group[0][1], values

    def size(self) -> int:
        full, remainder = divmod(self.upstream.size(), self._batch_size)
        return full + bool(remainder and not self._drop_remainder)


class Repeat(Step):
    name = "repeat"

    def __init__(self, upstream: Operator, count: int | None) -> None:
        super().__init__(upstream)
        self._count = count
        self.cursor_length += 1

    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        turn, within = (after[0], after[1:]) if after else (0, None)
        while self._count is None or turn < self._count:
            empty = within is None
            this_pass = dataclasses.replace(run, key=(run.key, turn))
            for cursor, number, values in self.upstream.rows(this_pass, within):
                empty = False
                yield (turn, *cursor), number, values
            if self._count is None and (empty or run.counting):
                return
            turn, within = turn + 1, None

    def size(self) -> int:
        # Of an endless repeat, one pass, as in MindSpore.
        return self.upstream.size() * (self._count or 1)

    def signature(self) -> str:
        return "repeat"

    def outline(self) -> str:
        return f"repeat({self._count})"
