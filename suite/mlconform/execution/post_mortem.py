"""What is known of a process that gave no answer."""

import contextlib
import os
import signal
import time

from mlconform.checking.tracebacks import describe_stack
from mlconform.core.outcome import Finding, Outcome
from mlconform.core.waiting import wait_until
from mlconform.execution.process import POLL_SECONDS, Ended, Process
from mlconform.execution.startup import DUMP_STACK

_GRACE_SECONDS = 5.0
_LAST_WORDS_LINES = 10


class Lost(Exception):
    """The process hung or crashed."""

    def __init__(self, outcome: Outcome, *lines: str) -> None:
        self.finding = Finding(outcome, "\n".join(filter(None, lines)))


def next_message(process: Process, seconds: float, slack: float = 0) -> object:
    """Raises `Lost` if none comes within `seconds` and the `slack` that its message leaves out."""
    try:
        return process.receive(seconds + slack)
    except Ended:
        raise crash(process) from None
    except TimeoutError:
        raise _hang(process, seconds) from None


def crash(process: Process) -> Lost:
    wait_until(lambda: process.status() is not None, _GRACE_SECONDS)
    if (status := process.status()) is None:
        how = "closed its connection to the suite"
    else:
        how = f"exited with status {status}" if status >= 0 else f"died of {_name(-status)}"
    last_words = "\n".join(process.take_output().splitlines()[-_LAST_WORDS_LINES:])
    return Lost(
        Outcome.CRASHED,
        f"The process {how}.",
        describe_stack(process.stack_dump()),
        last_words and f"Its last output:\n{last_words}",
    )


def _hang(process: Process, seconds: float) -> Lost:
    advice = "If it is only slow, raise --timeout."
    return Lost(Outcome.HUNG, f"No answer in {seconds:g} s. {advice}", current_stack(process))


def current_stack(process: Process) -> str:
    with contextlib.suppress(ProcessLookupError):
        os.kill(process.pid, DUMP_STACK)
    deadline = time.monotonic() + _GRACE_SECONDS
    dump, earlier = "", ""
    while (not dump or dump != earlier) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        dump, earlier = process.stack_dump(), dump
    return describe_stack(dump)


def _name(signal_number: int) -> str:
    try:
        return signal.Signals(signal_number).name
    except ValueError:
        return f"signal {signal_number}"
