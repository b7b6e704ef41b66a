"""The operator behind `map`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlconform_reference.pipeline.errors import BadRow
from mlconform_reference.pipeline.operator import Operator, Pass, Step
from mlconform_reference.pipeline.parallel import OrderedWorkers
from mlconform_reference.pipeline.randomness import per_thread
from mlconform_reference.pipeline.rows import Cursor, Row, Rows, Values
from mlconform_reference.pipeline.transform import Task, Transform

_MOST_ROWS_PER_WORKER = 128
_LEAST_ITEMS_PER_WORKER = 4


@dataclass(frozen=True)
class _Layout:
    inputs: list[int]
    order: list[int]
    """For each column that leaves, its place in the row's columns followed by the outputs."""
    columns: tuple[str, ...]
    outputs: tuple[str, ...]


class Map(Step):
    name = "map"

    def __init__(
        self,
        upstream: Operator,
        operations: Sequence[Callable[..., Any]],
        inputs: tuple[str, ...] | None,
        outputs: tuple[str, ...] | None,
        workers: int,
        processes: bool,
    ) -> None:
        super().__init__(upstream)
        self._operations = tuple(operations)
        self._inputs = inputs
        self._outputs = outputs
        self.workers = workers
        self.processes = processes

    def columns(self) -> tuple[str, ...]:
        return self._layout().columns

    def transform(self) -> Transform:
        return Transform(self._operations, self._layout().outputs)

    def _layout(self) -> _Layout:
        """As in MindSpore: outputs take their inputs' places if they are as many, or go first."""
        before = self.upstream.columns()
        inputs = self.positions_of(self._inputs or before[:1])
        outputs = self._outputs or tuple(before[at] for at in inputs)
        made = range(len(before), len(before) + len(outputs))
        if len(outputs) == len(inputs):
            replaced = dict(zip(inputs, made, strict=True))
            order = [replaced.get(at, at) for at in range(len(before))]
        else:
            order = [*made, *(at for at in range(len(before)) if at not in inputs)]
        columns = tuple((before + outputs)[at] for at in order)
        if clash := [name for name in outputs if columns.count(name) > 1]:
            raise self.failure(0, BadRow(f"There is a column {clash[0]!r} already."))
        return _Layout(inputs, order, columns, outputs)

    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        rows = self.upstream.rows(run, after)
        if self.workers == 1 and self not in run.pools:
            return self._in_this_thread(run, rows)
        return self._in_workers(run, rows)

    def _in_this_thread(self, run: Pass, rows: Rows) -> Rows:
        layout, apply, current = self._layout(), self.transform().apply, per_thread.row
        whole_row = layout.inputs == list(range(len(self.upstream.columns())))
        for cursor, number, values in rows:
            current.key = (run.key, self.number, cursor)
            try:
                results = apply(values if whole_row else _pick(values, layout.inputs))
            except BaseException as error:
                raise self.failure(number, error) from error
            yield cursor, number, results if whole_row else _pick(values + results, layout.order)

    def _in_workers(self, run: Pass, rows: Rows) -> Rows:
        layout = self._layout()

        def task(row: Row) -> Task:
            return (run.key, self.number, row[0]), _pick(row[2], layout.inputs)

        pool = run.pools.get(self)
        workers = pool.workers() if pool else [self.transform().answer] * self.workers
        rows_ahead = min(run.rows_ahead, self.workers * _MOST_ROWS_PER_WORKER)
        in_flight = max(rows_ahead // self.rows_per_item, _LEAST_ITEMS_PER_WORKER * self.workers)
        ordered = OrderedWorkers(run.background, workers, in_flight)
        for (cursor, number, values), results in ordered.map(rows, task):
            if isinstance(results, BaseException):
                raise self.failure(number, results) from results
            yield cursor, number, _pick(values + results, layout.order)


def _pick(values: Values, positions: Sequence[int]) -> Values:
    return tuple(map(values.__getitem__, positions))
