"""Rounds that end before their jobs do."""

from typing import Literal

from mlconform.checking import NotApplicable, call, require, wait_until
from mlconform.contracts.collector.harness.collectors import Collectors, Opened
from mlconform.contracts.collector.harness.event_log import Log
from mlconform.contracts.collector.harness.job import Script
from mlconform.contracts.collector.harness.job_steps import Await, Raise
from mlconform.contracts.collector.harness.round_results import Collected

Ending = Literal["deadline", "quorum", "failure"]

ITEMS = 4


def open_for(collectors: Collectors, ending: Ending, workers: int = 2) -> Opened:
    if ending == "deadline":
        return collectors.open(ITEMS, workers=workers, deadline=collectors.soon).warm_up()
    if ending == "quorum":
        return collectors.open(ITEMS, workers=workers, thresholds=[(2 / ITEMS, 0)])
    # A first job for each worker, and one to hold for each but the worker whose job raises.
    return collectors.open(max(ITEMS, 2 * workers - 1), workers=workers)


def cut_short(collectors: Collectors, opened: Opened, ending: Ending, stuck: Script) -> Collected:
    """The first jobs end, the last of them once others are held, and those follow `stuck`.

    A framework that keeps its jobs in one queue per worker may start no more. It is given a pause.
    """
    workers, pause = opened.config.workers, collectors.pause
    if ending == "failure":
        # No worker's first job is held. It may have been submitted before the one that raises,
        # and a framework that takes its results in order would then never see the failure.
        together: list[Script] = [[Await("start", workers, pause)]] * (workers - 1)
        failing: Script = [Await("held", workers - 1, pause), Raise()]
        collected = opened.attempt(*together, failing, rest=stuck, release_after=2 * pause)
    else:
        second: Script = [Await("held", min(workers - 1, ITEMS - 2), pause)]
        limit = collectors.soon + pause + collectors.overdue
        collected = opened.attempt([], second, rest=stuck, release_after=limit)
    if collected.was_released:
        raise NotApplicable("The round waited for all its jobs.")
    require(
        collected.log.events("start"),
        "a job starts before the round ends, but none did. On a slow machine, raise --timeout",
    )
    return collected


def let_late_jobs_end(collectors: Collectors, log: Log) -> None:
    def have_ended() -> bool:
        ended = log.items("end")
        return all(e.item in ended or not e.process.is_alive() for e in log.events("held"))

    log.release()
    call(wait_until, have_ended, collectors.patience)
