"""The framework's counts, against what it delivered."""

from mlconform.checking import NotApplicable, Violation, case, require, requirement
from mlconform.contracts.collector.harness.collectors import Collectors, numbered
from mlconform.contracts.collector.harness.interrupted_rounds import cut_short, open_for
from mlconform.contracts.collector.harness.job import Script
from mlconform.contracts.collector.harness.job_steps import SLEEPER, Raise, Shell, Vary, hold
from mlconform.contracts.collector.harness.round_results import Collected
from mlconform.contracts.collector.protocol import Monitor


def monitored(collectors: Collectors, mishap: str) -> tuple[Collected, Monitor]:
    if mishap == "deadline":
        collected = cut_short(collectors, open_for(collectors, "deadline"), "deadline", [hold])
    elif mishap == "timeout":
        opened = collectors.open(4, job_timeout=collectors.soon)
        limit = collectors.soon + collectors.overdue
        collected = opened.attempt([], [], [], [Shell(SLEEPER)], release_after=limit)
    else:
        opened = collectors.open(numbered(6, f=100.0, g=50.0))
        opened.collect()  # Counts that run on from round to round show in the second.
        first: list[Script] = [[], [], [Raise()], [Raise()]] if mishap == "failure" else []
        collected = opened.attempt(*first, rest=[Vary(20)])
    if collected.error and mishap == "none":
        raise collected.error
    if collected.monitor is None:
        raise NotApplicable("collect() raises in this round, so there are no counts to check.")
    require(collected.log.events("start"), "a job starts in the round, but none did")
    return collected, collected.monitor


@requirement(
    "COL-05",
    case("healthy", mishap="none"),
    case("failure", mishap="failure"),
    case("deadline", needs=["deadline"], mishap="deadline"),
    shares="monitor",
)
def test_counts_what_it_delivered(collectors: Collectors, mishap: str) -> None:
    collected, monitor = collectors.once(monitored, mishap)

    steps = sum(len(each.actions) for each in collected.trajectories)
    for name, got, expected in (
        ("successes", monitor.successes, len(collected.items)),
        ("steps", monitor.steps, steps),
    ):
        if got != expected:
            raise Violation(
                f"the monitor's {name}: got {got}, but the delivered data has {expected}"
            )


@requirement(
    "COL-06",
    case("failure", mishap="failure"),
    case("deadline", needs=["deadline"], mishap="deadline"),
    case("timeout", needs=["timeout"], mishap="timeout"),
    shares="monitor",
    seconds=1,
)
def test_accounts_for_every_item(collectors: Collectors, mishap: str) -> None:
    collected, monitor = collectors.once(monitored, mishap)

    if monitor.successes + monitor.unsuccessful != collected.size:
        raise Violation(
            f"items that the monitor accounts for: got {monitor.successes} that succeeded and "
            f"{monitor.unsuccessful} that did not, expected {collected.size} in all"
        )
