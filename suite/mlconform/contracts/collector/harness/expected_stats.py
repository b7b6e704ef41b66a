"""The stats and rewards that the adapter's declared formulas give."""

import math
from collections.abc import Mapping

from mlconform.checking import Trajectory, Violation, arrange
from mlconform.contracts.collector.harness.collectors import Items
from mlconform.contracts.collector.harness.round_results import Collected, Delivered
from mlconform.contracts.collector.protocol import CollectorAdapter, Stat

# A SequenceExample holds rewards as float32.
_TOLERANCE = 1e-6


def assert_near(*, got: float, expected: float, what: str, plot: Trajectory | None = None) -> None:
    if not math.isclose(got, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
        error = Violation(f"{what}: got {got:.7g}, expected {expected:.7g}")
        error.trajectory = plot
        raise error


class ExpectedStats:
    def __init__(self, adapter: CollectorAdapter, items: Items, decay: float) -> None:
        self._adapter = adapter
        self._items = items
        self._decay = decay
        self._averages = {
            (item, key): [(0, cost, cost)] for item in items for key, cost in items[item].items()
        }
        """By item and key: the number of costs so far, the average seen and the average due."""

    def follow(
        self, collected: Collected, costs: Items, stats: Mapping[str, Mapping[str, Stat]]
    ) -> None:
        """Take in what a round delivered, and compare its rewards and the stats after it."""
        for each in collected.trajectories:
            history, cost = self._averages[each.item, each.key], costs[each.item][each.key]
            before, count = history[-1][-1], len(history)
            where = f"{each.item}, key {each.key}, for cost {cost:g} after an average of {before:g}"
            _assert_rewards(each, arrange(self._adapter.score, cost, before), where)
            default, got = stats.get(each.item, {}).get(each.key, (math.nan, math.nan))
            heuristic = self._items[each.item][each.key]
            assert_near(got=default, expected=heuristic, what=f"the heuristic's cost of {where}")
            due = arrange(self._adapter.average, before, cost, self._decay, count)
            history.append((count, got, due))
            plot = Trajectory.of(f"the average of {each.item}, key {each.key}", history, "round")
            assert_near(got=got, expected=due, what=f"the new average of {where}", plot=plot)


def _assert_rewards(trajectory: Delivered, expected: float, where: str) -> None:
    rewards, steps = trajectory.rewards, len(trajectory.actions)
    if len(rewards) != steps:
        raise Violation(f"rewards of {where}: got {len(rewards)}, for {steps} steps")
    for step, reward in enumerate(rewards):
        assert_near(got=reward, expected=expected, what=f"reward {step} of {where}")
