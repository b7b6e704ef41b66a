"""The suite's job. The policy's bytes tell it what to do, so the framework cannot know."""

import json
import pickle
import subprocess
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlconform.contracts.collector.harness.event_log import Log
from mlconform.contracts.collector.protocol import Episode, Stat

DEFAULT_COST = 100.0


@dataclass
class Work:
    """The state of one job, which the steps of its script read and change."""

    item: str
    plan: "Plan"
    stats: Mapping[str, Stat] | None
    run: Callable[[Sequence[str]], bytes]
    defaults: Mapping[str, float]
    costs: dict[str, Any]
    """By key."""
    steps: int = 3
    extra: bytes = b""
    """Appended to the first observation."""
    actions: Sequence[int] | None = None
    observations: Sequence[bytes] = ()
    """In place of those after the first."""

    def note(self, kind: str, **facts: object) -> None:
        self.plan.log.add(kind, self.item, **facts)


Step = Callable[[Work], object]
Script = Sequence[Step]


@dataclass(frozen=True)
class Plan:
    """What the suite sends as a round's policy: the scripts that the jobs follow."""

    log: Log
    number: int
    """The round's number, counted from 1."""
    first: Sequence[Script] = ()
    """For the jobs that start first, whichever those are. So no check assumes a schedule."""
    rest: Script = ()
    ballast: bytes = field(default=b"", repr=False)

    def policy(self) -> bytes:
        return pickle.dumps(self)


def item_bytes(name: str, defaults: Mapping[str, float], padding: int = 0) -> bytes:
    """`defaults` has the heuristic's cost for each key."""
    return json.dumps([name, defaults]).encode() + b" " * padding


def steps_of(item: str, key: str, number: int, count: int) -> tuple[list[int], list[bytes]]:
    """Actions, and observations that say whose they are."""
    observations = [f"{item}|{key}|{number}|{step}|".encode() for step in range(count)]
    return [zlib.crc32(observation) % 2**20 for observation in observations], observations


def _run_plainly(command: Sequence[str]) -> bytes:
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def job(
    item: bytes,
    policy: bytes | None,
    *,
    stats: Mapping[str, Stat] | None = None,
    run: Callable[[Sequence[str]], bytes] | None = None,
) -> dict[str, Episode]:
    name, defaults = json.loads(item)
    if policy is None:
        return {key: Episode(cost, *steps_of(name, key, 0, 1)) for key, cost in defaults.items()}
    plan: Plan = pickle.loads(policy)
    costs = dict.fromkeys(defaults, DEFAULT_COST)
    work = Work(name, plan, stats, run or _run_plainly, defaults, costs)
    given = {key: [float(value) for value in stat] for key, stat in (stats or {}).items()}
    work.note("start", stats=given, has_run=run is not None, policy_size=len(policy))
    place = plan.log.items("start").index(name) if plan.first else 0
    for act in plan.first[place] if place < len(plan.first) else plan.rest:
        act(work)
    episodes = {}
    for key, cost in work.costs.items():
        actions, observations = steps_of(name, key, plan.number, work.steps)
        if observations:
            observations = [observations[0] + work.extra, *(work.observations or observations[1:])]
        episodes[key] = Episode(cost, work.actions or actions, observations)
    work.note("end")
    return episodes
