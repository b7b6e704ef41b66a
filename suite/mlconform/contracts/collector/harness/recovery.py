"""One collector goes through the same mishap twice, with healthy rounds in between."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Literal

from mlconform.checking import (
    Interrupted,
    NotApplicable,
    Stalled,
    call,
    can_interrupt,
    interrupting,
)
from mlconform.contracts.collector.harness import job_steps
from mlconform.contracts.collector.harness.collectors import Collectors, Opened
from mlconform.contracts.collector.harness.interrupted_rounds import let_late_jobs_end
from mlconform.contracts.collector.harness.job import Script
from mlconform.contracts.collector.harness.job_steps import Await, Raise, Shell, Sleep, die, hold
from mlconform.contracts.collector.harness.round_results import Collected, Draws, draws_in
from mlconform.contracts.collector.protocol import Stat

Mishap = Literal["failure", "death", "timeout", "deadline", "interrupt"]

ITEMS, WORKERS = 4, 2

_DESCRIPTIONS = {
    "failure": "round in which every job raised",
    "death": "round in which workers died",
    "timeout": "round in which a job exceeded its timeout",
    "deadline": "round that its deadline ended",
    "interrupt": "round that KeyboardInterrupt ended",
}


@dataclass
class Stage:
    """A round with the mishap, and the healthy rounds that follow it. The first stage has none."""

    when: str
    bad: Collected | None = None
    was_handled: bool = True
    """The mishap was reported, or its jobs were stopped without the suite's help."""
    lost: set[str] = field(default_factory=set)
    """The items whose jobs had ended when that round did, and which it did not deliver."""
    stats: dict[str, dict[str, Stat]] = field(default_factory=dict)
    """Before the healthy rounds."""
    given: dict[str, dict[str, Stat]] = field(default_factory=dict)
    """The stats that the first of them gave to its jobs."""
    rounds: list[Collected] = field(default_factory=list)
    used_all_workers: bool = False
    draws: Draws = field(default_factory=dict)
    stall: str = ""
    """What did not return. That ends the stages."""


def go_through(collectors: Collectors, mishap: Mishap) -> list[Stage]:
    opened = collectors.open(
        ITEMS,
        workers=WORKERS,
        seed=collectors.if_capable("corpus", 1),
        deadline=collectors.soon if mishap == "deadline" else None,
        job_timeout=collectors.soon if mishap == "timeout" else None,
    )
    _run_healthy_rounds(collectors, opened, first := Stage("at the start"), mishap)
    if not first.rounds[-1].is_whole:
        raise NotApplicable(f"Even a healthy round loses results: {first.rounds[-1]}")
    # Several requirements read these stages, and a hang must not be blamed on all of them.
    opened.gives_up_after = 0.8 * collectors.time_limit
    stages = [first]
    for which in ("first", "second"):
        stages.append(stage := Stage(f"after the {which} {_DESCRIPTIONS[mishap]}"))
        try:
            _run_bad_round(collectors, opened, stage, mishap, is_second=which == "second")
            _run_healthy_rounds(collectors, opened, stage, mishap)
        except Stalled as stall:
            stage.stall = f"in or {stage.when}, {stall}"
            break
        if stage.rounds[-1].error:
            break
    return stages


def _run_bad_round(
    collectors: Collectors, opened: Opened, stage: Stage, mishap: Mishap, *, is_second: bool
) -> None:
    if mishap == "interrupt":
        _interrupt(collectors, opened)
        return
    together = Await("start", WORKERS, collectors.pause)
    child: Script = [Shell(job_steps.SLEEPER)] if collectors.has("cancel") else [hold]
    slow: Script = [Sleep(0.4 * collectors.soon)]
    scripts: dict[Mishap, list[Script]] = {
        "failure": [[Raise()]] * ITEMS,
        # Only the death of all is sure to include the worker that replaced the first.
        "death": [[together, die]] * (WORKERS if is_second else 1),
        # The other worker is in the middle of a job when the timeout comes.
        "timeout": [[Shell(job_steps.TALKER)], slow, slow, slow],
        # The third result is sure to come behind a job that is stuck.
        "deadline": [[hold], [], [], child],
    }
    has_limit = mishap in ("timeout", "deadline")
    limit = collectors.soon + collectors.overdue if has_limit else None
    stage.bad = bad = opened.attempt(*scripts[mishap], release_after=limit)
    stage.lost = set(bad.log.items("end")) - bad.items
    if has_limit:
        stage.was_handled = not bad.was_released and not collectors.survivors(bad.log.children())
    else:
        stage.was_handled = bad.is_whole or bad.reports_failure
    let_late_jobs_end(collectors, bad.log)


def _interrupt(collectors: Collectors, opened: Opened) -> None:
    """While the last jobs run. They then end, so that only their answers are left over."""
    if not can_interrupt():
        raise NotApplicable("Only the main thread can be interrupted, and this is another.")
    quick: list[Script] = [[]] * (ITEMS - 1)
    plan = opened.plan(*quick, rest=[Await("end", ITEMS - 1, collectors.pause), Sleep(0.2), hold])
    limit, opened.gives_up_after = opened.gives_up_after, None
    with contextlib.suppress(Interrupted), interrupting(lambda: plan.log.events("held")):
        opened.run(plan, release_after=3 * collectors.pause)
    opened.gives_up_after = limit
    let_late_jobs_end(collectors, plan.log)
    call(time.sleep, collectors.pause)


def _run_healthy_rounds(
    collectors: Collectors, opened: Opened, stage: Stage, mishap: Mishap
) -> None:
    """Until all workers are back, or that is overdue."""
    stage.stats = opened.stats() if collectors.has("stats") else {}
    draw = [job_steps.draw] if mishap == "death" else []

    def is_last(collected: Collected) -> bool:
        if not stage.rounds:
            stage.given = collected.given_stats()
        stage.rounds.append(collected)
        stage.used_all_workers = collected.is_whole and not collected.log.events("gave-up")
        # A pool that a death has broken goes on raising.
        return stage.used_all_workers or (mishap == "death" and collected.error is not None)

    opened.until(is_last, [Await("start", WORKERS, collectors.pause / 2), *draw])
    stage.draws = draws_in(*(each.log for each in stage.rounds))
