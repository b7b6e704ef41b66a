"""Rounds that end before their jobs do."""

from typing import Literal

from mlconform.checking.signals import NotApplicable, require
from mlconform.contracts.collector.acts import Await, Raise
from mlconform.contracts.collector.delivery import Collected
from mlconform.contracts.collector.harness import Collectors, Opened
from mlconform.contracts.collector.job import Script

Ending = Literal["deadline", "quorum", "failure"]

ITEMS = 4


def open_for(collectors: Collectors, ending: Ending, workers: int = 2) -> Opened:
    if ending == "deadline":
        return collectors.open(ITEMS, workers=workers, deadline=collectors.soon).warm_up()
    return collectors.open(
        ITEMS, workers=workers, thresholds=[(2 / ITEMS, 0)] if ending == "quorum" else ()
    )


def cut_short(collectors: Collectors, opened: Opened, ending: Ending, stuck: Script) -> Collected:
    """Two jobs end, the second once the other workers are held, and the others follow `stuck`.

    A framework that keeps its jobs in one queue per worker may start no third. It is given a pause.
    """
    second: Script = [Await("held", min(opened.config.workers - 1, ITEMS - 2), collectors.pause)]
    if ending == "failure":
        collected = opened.attempt(
            [], [*second, Raise()], rest=stuck, release_after=2 * collectors.pause
        )
    else:
        limit = collectors.soon + collectors.pause + collectors.overdue
        collected = opened.attempt([], second, rest=stuck, release_after=limit)
    if collected.was_released:
        raise NotApplicable("The round waited for all its jobs.")
    require(collected.log.events("start"), "a job has started")
    return collected
