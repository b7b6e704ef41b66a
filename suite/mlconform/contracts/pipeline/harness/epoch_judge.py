"""Judge the epochs of any setup by what its stages must deliver."""

import itertools
from collections import Counter

from mlconform.checking import Violation
from mlconform.contracts.pipeline.harness.declarations import declared_lanes
from mlconform.contracts.pipeline.harness.delivered_items import (
    Item,
    assert_fresh,
    assert_groups,
    draws_of,
    groups_of,
    listed,
    rows_of,
)
from mlconform.contracts.pipeline.harness.pipelines import Pipelines
from mlconform.contracts.pipeline.harness.probes import is_kept
from mlconform.contracts.pipeline.harness.scenario_setups import Setup
from mlconform.contracts.pipeline.oracles import row_order as oracle
from mlconform.contracts.pipeline.recipe import Batch, Filter, Map, RandomMap, Recipe, Shuffle


class EpochJudge:
    """The order is fixed only without a shuffle, a shard, and a filter that workers may apply."""

    def __init__(self, pipelines: Pipelines, setup: Setup, recipe: Recipe) -> None:
        self._setup, self._recipe = setup, recipe
        self._policy = pipelines.conventions.uneven_shards
        self._batch = recipe.find(Batch)
        self._lanes = [
            [row for row in lane if is_kept(row) or not recipe.find(Filter)]
            for lane in declared_lanes(pipelines.adapter, setup.rows, recipe)
        ]

    def assert_rank(self, items: list[Item], when: str) -> None:
        recipe, groups = self._recipe, groups_of(items)
        if recipe.find(Shuffle):
            _assert_shuffled(rows_of(items), when)
        elif not self._setup.shards and not (recipe.find(Filter) and recipe.workers > 1):
            expected = oracle.in_turn(self._lanes, self._batch)
            assert_groups(got=groups, expected=expected, when=when)
        if not oracle.is_batched(groups, self._batch, len(self._lanes)):
            raise Violation(
                f"the sizes of the batches {when}: got {list(map(len, groups))}, expected those "
                f"of {self._batch} in {len(self._lanes)} lane(s)"
            )
        for item in items if recipe.find(Map) else ():
            if item["mark"] != item.rows:
                raise Violation(
                    f"the map's results for the rows {listed(item.rows)} {when}: got "
                    f"{listed(item['mark'])}, expected {listed(item.rows)}"
                )
        if recipe.find(RandomMap):
            assert_fresh(draws_of(items), when)

    def assert_together(self, ranks: list[list[Item]], when: str) -> None:
        got = Counter(row for items in ranks for row in rows_of(items))
        due = Counter(oracle.flat(self._lanes))
        if foreign := sorted(got.keys() - due.keys()):
            raise Violation(f"the rows {when}: got {listed(foreign)}, which the filter drops")
        allowed = oracle.leeway(
            self._setup.rows, len(ranks), self._policy, self._batch, len(self._lanes)
        )
        for what, rows, most in zip(
            ("missing", "repeated"), (due - got, got - due), allowed, strict=True
        ):
            if rows.total() > most:
                raise Violation(
                    f"{what} rows {when}: got {rows.total()}, {listed(sorted(rows))}, expected "
                    f"{f'at most {most}' if most else 'none'}"
                )
        steps = [len(items) for items in ranks]
        if self._policy != "kept" and not self._recipe.find(Filter) and len(set(steps)) > 1:
            raise Violation(
                f"the number of items in each of the {self._policy} shards {when}: got {steps}, "
                "expected the same"
            )


def _assert_shuffled(rows: list[int], when: str) -> None:
    successor = dict(itertools.pairwise(sorted(rows)))
    together = sum(successor.get(row) == after for row, after in itertools.pairwise(rows))
    # By chance, less than once in a million times.
    if len(rows) >= 20 and together > 0.6 * len(rows):
        raise Violation(f"the order {when}: got {listed(rows)}, expected it to be mixed")
