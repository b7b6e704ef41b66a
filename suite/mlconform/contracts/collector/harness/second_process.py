"""A collector in a second process, which the check may stop or kill."""

import time
from collections.abc import Callable
from pathlib import Path

from mlconform.checking import Subprocess, Vacuous, while_importing
from mlconform.contracts.collector.harness.event_log import Log


def await_round(parent: Subprocess, folder: Path, is_ready: Callable[[Log], object]) -> Log:
    """The log of a round that `parent` runs with `Collectors` in `folder`."""
    with while_importing():
        while not parent.has_ended():
            for log in (Log(path.parent) for path in folder.glob("*/*/events")):
                if is_ready(log):
                    return log
            time.sleep(0.02)
    parent.result()
    raise Vacuous("The check cannot tell right from wrong unless a job starts, but none did.")
