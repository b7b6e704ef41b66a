"""What a reader delivered, and its comparison with what was due."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlconform.checking import Arrays, Trajectory, Violation, assert_identical, received
from mlconform.contracts.pipeline.harness.sources import payload
from mlconform.contracts.pipeline.oracles.row_order import Groups, flat
from mlconform.contracts.pipeline.recipe import Batch, Recipe

_MOST_LISTED = 12
_PLOTTED_AROUND = 100


def _unboxed(delivered: Arrays) -> Arrays:
    """An array of objects is the pipeline's doing. PIPE-02 judges that, and the others go on."""
    if not isinstance(delivered, Mapping):
        return delivered
    columns = dict(delivered)
    for name, array in columns.items():
        if isinstance(array, np.ndarray) and array.dtype == object:
            try:
                columns[name] = np.array(array.tolist())
            except ValueError:
                raise Violation(f"{name}: got rows of unequal shape in one batch") from None
    return columns


class Item:
    """One row or batch."""

    def __init__(self, delivered: Arrays) -> None:
        self.columns = received(_unboxed(delivered), "what read() returned")
        self.uncopied = delivered

    def __getitem__(self, column: str) -> list[Any]:
        """The values of a scalar column, one per row."""
        values: list[Any] = self.columns[column].ravel().tolist()
        return values

    @property
    def rows(self) -> list[int]:
        return [int(number) for number in self["row"]]

    def assert_whole(self, recipe: Recipe) -> None:
        """Every column is there, in its shape, and belongs to the rows that the item names."""
        if missing := [name for name in recipe.names if name not in self.columns]:
            raise Violation(f"the columns: got {list(self.columns)}, which lacks {missing[0]!r}")
        numbers = self.columns["row"]
        lead = (numbers.size,) if recipe.find(Batch) else ()
        for column in recipe.source.columns:
            shape = self.columns[column.name].shape
            if shape != lead + column.shape and None not in column.shape:
                raise Violation(
                    f"{column.name} of the rows {listed(self.rows)}: got shape {shape}, "
                    f"expected {lead + column.shape}"
                )
        if "data" in recipe.names:
            expected = {"data": payload(numbers, self.columns["data"].shape[-1])}
            if not np.array_equal(self.columns["data"], expected["data"]):
                when = f"of the rows {listed(self.rows)}"
                assert_identical(got=self.columns, expected=expected, when=when)


def groups_of(items: Iterable[Item]) -> Groups:
    return [item.rows for item in items]


def rows_of(items: Iterable[Item]) -> list[int]:
    return flat(groups_of(items))


def draws_of(items: Iterable[Item]) -> list[float]:
    return [value for item in items for value in item["random"]]


def listed(values: Sequence[object]) -> str:
    shown = ", ".join(map(str, values[:_MOST_LISTED]))
    return f"[{shown}{', ...' if len(values) > _MOST_LISTED else ''}]"


def _tally(got: Sequence[int], expected: Sequence[int]) -> str:
    missing, extra = Counter(expected) - Counter(got), Counter(got) - Counter(expected)
    parts = [
        f"{rows.total()} {what}: {listed(sorted(rows))}"
        for what, rows in (("missing", missing), ("extra or repeated", extra))
        if rows
    ]
    return "; ".join(parts)


def assert_groups(*, got: Groups, expected: Groups, when: str) -> None:
    if got == expected:
        return
    at = next(at for at in range(len(got) + 1) if got[at : at + 1] != expected[at : at + 1])
    seen, due = (
        f"the rows {listed(g[at])}" if g[at:] and g[at] else "no rows" for g in (got, expected)
    )
    tally = _tally(flat(got), flat(expected))
    error = Violation(f"item {at} {when}: got {seen}, expected {due}{tally and f' ({tally})'}")
    error.trajectory = _order_around(len(flat(got[:at])), flat(got), flat(expected))
    raise error


def _order_around(position: int, got: list[int], expected: list[int]) -> Trajectory | None:
    pairs = itertools.zip_longest(got, expected, fillvalue=math.nan)
    points = [(at, *pair) for at, pair in enumerate(pairs) if abs(at - position) < _PLOTTED_AROUND]
    return Trajectory.of("the row's number in the source", points, "row") if points else None


def assert_each_once(*, got: Sequence[int], expected: Sequence[int], when: str) -> None:
    """In any order."""
    if tally := _tally(got, expected):
        raise Violation(f"the rows {when}: got {len(got)}, expected {len(expected)} ({tally})")


def assert_fresh(values: Sequence[float], when: str) -> None:
    # Chance gives under one repeat in 300 draws from 50,000 values. A shared stream gives dozens.
    if (repeats := len(values) - len(set(values))) > max(len(values) // 16, 3):
        raise Violation(
            f"{len(values)} random numbers {when}: got {repeats} repeats, expected almost none"
        )
