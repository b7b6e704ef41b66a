"""A round's results, copied out of the framework, and the assertions about them."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from mlconform.checking import ProtocolError, Raised, Violation, require
from mlconform.contracts.collector.harness.event_log import Log
from mlconform.contracts.collector.protocol import Best, Monitor, Round, Stat, Trajectory

_Entry = TypeVar("_Entry")
_OWNER = re.compile(rb"([\w./-]+)\|(\w+)\|(\d+)\|\d+\|")
_MOST_NAMES = 6

Draws = dict[str, list[float]]
"""By the module whose generator gave them."""


class Delivered(NamedTuple):
    """A trajectory, with the item, key and round that its first observation names."""

    item: str
    key: str
    number: int
    actions: list[int]
    observations: list[bytes]
    rewards: list[float]

    @property
    def extra(self) -> bytes:
        return self.observations[0].split(b"|", 4)[-1]


class Delivery(NamedTuple):
    trajectories: list[Delivered]
    failures: list[str]
    monitor: Monitor | None


def _delivered(trajectory: Trajectory) -> Delivered:
    observations = [bytes(memoryview(each)) for each in trajectory.observations]
    actions = list(map(operator.index, trajectory.actions))
    rewards = list(map(float, trajectory.rewards))
    if not (owner := _OWNER.match(b"".join(observations[:1]))):
        raise Violation(
            "the round delivered a trajectory that no job produced, with the observations "
            f"{observations!r:.200}"
        )
    item, key, number = (part.decode() for part in owner.groups())
    return Delivered(item, key, int(number), actions, observations, rewards)


def copied(value: object, *, has_monitor: bool, allows_empty: bool) -> Delivery:
    """With `allows_empty`, a trajectory without steps is left out: nothing says whose it is."""
    if not isinstance(value, Round):
        raise ProtocolError(f"read() returned a {type(value).__name__}. Return a Round.")
    if has_monitor and not isinstance(value.monitor, Monitor):
        raise ProtocolError(f"It declares 'monitor', and a round's monitor is {value.monitor!r}.")
    try:
        trajectories = [
            _delivered(each)
            for each in value.trajectories
            if len(each.observations) or not allows_empty
        ]
        failures = list(map(str, value.failures))
    except (AttributeError, TypeError, ValueError) as error:
        raise ProtocolError(
            f"In what read() returned: {error}. Each Trajectory has integers as its actions, "
            "bytes as its observations and numbers as its rewards."
        ) from None
    return Delivery(trajectories, failures, value.monitor if has_monitor else None)


def _table(value: Any, entry: Callable[..., _Entry], source: str) -> dict[str, dict[str, _Entry]]:
    try:
        return {
            item: {key: entry(*fields) for key, fields in entries.items()}
            for item, entries in value.items()
            if entries
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise ProtocolError(f"In what {source} returned: {error}. Give a Table.") from None


def copied_stats(value: object) -> dict[str, dict[str, Stat]]:
    return _table(value, lambda default, average: Stat(float(default), float(average)), "stats()")


def copied_best(value: object, source: str = "best()") -> dict[str, dict[str, Best]]:
    return _table(value, lambda cost, actions: Best(float(cost), list(map(int, actions))), source)


def draws_in(*logs: Log) -> Draws:
    draws: Draws = {}
    for event in (event for log in logs for event in log.events("draw")):
        for module, value in event.facts.items():
            draws.setdefault(module, []).append(value)
    return draws


def listed(names: Iterable[object]) -> str:
    names = sorted(map(str, names))
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return (", ".join(names[:_MOST_NAMES]) or "none") + more


def assert_equal_tables(
    *, got: Mapping[str, Mapping[str, Any]], expected: Mapping[str, Mapping[str, Any]], when: str
) -> None:
    for item in sorted(got.keys() | expected.keys()):
        seen, due = got.get(item, {}), expected.get(item, {})
        for key in sorted(seen.keys() | due.keys()):
            if seen.get(key) != due.get(key):
                raise Violation(
                    f"{item}, key {key}, {when}: got {seen.get(key)}, expected {due.get(key)}"
                )


@dataclass(frozen=True)
class Collected:
    number: int
    size: int
    """How many items the round was to sample."""
    log: Log
    seconds: float
    was_released: bool
    """Whether it came back only after the check had let the held jobs go."""
    error: Raised | None
    native: object
    trajectories: list[Delivered]
    failures: list[str]
    monitor: Monitor | None

    @property
    def items(self) -> set[str]:
        return {each.item for each in self.trajectories}

    @property
    def is_whole(self) -> bool:
        fresh = {each.item for each in self.trajectories if each.number == self.number}
        return len(fresh) == self.size

    @property
    def signals_failure(self) -> bool:
        return bool(self.error or self.failures or (self.monitor and self.monitor.unsuccessful))

    @property
    def reports_failure(self) -> bool:
        """By an exception, a record or a lower count of successes."""
        return self.signals_failure or bool(self.monitor and self.monitor.successes < self.size)

    @property
    def counts(self) -> tuple[int, int, int] | None:
        """The monitor's successes, steps and unsuccessful items, if the round is whole."""
        if self.monitor is None or not self.is_whole:
            return None
        return self.monitor.successes, self.monitor.steps, self.monitor.unsuccessful

    def unless_raised(self) -> Self:
        if self.error:
            raise self.error
        return self

    def culprit(self) -> str:
        culprits = self.log.items("fault")
        require(culprits, "the job that the suite set up to fail is run, but it never ran")
        return culprits[0]

    def given_stats(self) -> dict[str, dict[str, Stat]]:
        return {
            start.item: {key: Stat(*stat) for key, stat in start.facts["stats"].items()}
            for start in self.log.events("start")
        }

    def __str__(self) -> str:
        if self.error:
            return f"round {self.number}: {self.error}"
        first = f", such as {self.failures[0]!r:.300}" if self.failures else ""
        return (
            f"round {self.number} gave results for {len(self.items)} of {self.size} items, and "
            f"{len(self.failures)} failure record(s){first}"
        )

    def assert_fresh(self, why: str) -> None:
        for each in self.trajectories:
            if each.number != self.number:
                raise Violation(
                    f"the result for {each.item} in round {self.number} was made with "
                    f"the policy of round {each.number}. {why}"
                )

    def assert_none_twice(self, when: str = "") -> None:
        counts = Counter((each.item, each.key) for each in self.trajectories)
        if repeated := [item for (item, _), count in counts.items() if count > 1]:
            raise Violation(
                f"{when}{', ' * bool(when)}{self}. Delivered more than once: {listed(repeated)}."
            )

    def assert_whole(self, corpus: Collection[str]) -> None:
        """One trajectory for each sampled item and key."""
        self.assert_none_twice()
        if len(self.items) != self.size:
            sampled = corpus if len(corpus) == self.size else self.log.items("start")
            raise Violation(f"{self}. Missing: {listed(set(sampled) - self.items)}.")
