"""The process that imports the target and runs the checks that it is sent."""

import faulthandler
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import cast

import pytest

from mlconform import importing
from mlconform.checking import boundary
from mlconform.errors import UsageError
from mlconform.outcome import Finding, Outcome, worst
from mlconform.plugin import cases, findings
from mlconform.plugin.isolation.messages import (
    ALIVE,
    ALIVE_INTERVAL,
    DUMP_STACK,
    SPOILED,
    STOP,
    Smoke,
    Start,
)
from mlconform.plugin.loaded import LoadedTarget
from mlconform.plugin.own_pytest import run_own_pytest
from mlconform.plugin.state import ADAPTERS, PLANNED_CASE, SETTINGS
from mlconform.report.plan import PlannedCase
from mlconform.spec import CONTRACTS_FOLDER


class _Server:
    """A pytest plugin that replaces the test loop."""

    def __init__(self, connection: Connection, start: Start) -> None:
        self._connection = connection
        self._start = start
        self._findings: list[Finding] = []
        self._lock = threading.Lock()
        self._last_sent = 0.0
        self._stopped = False

    def _send(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)
            self._last_sent = time.monotonic()

    def _restart_clock(self) -> None:
        if time.monotonic() - self._last_sent > ALIVE_INTERVAL:
            self._send(ALIVE)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            with importing.for_good():
                target = LoadedTarget(self._start.settings, self._start.components)
        except UsageError as error:
            self._send(error)
            return True
        session.config.stash[SETTINGS] = self._start.settings
        session.config.stash[ADAPTERS] = target.adapters
        self._send(target.profiles)
        boundary.on_answer.append(self._restart_clock)
        boundary.on_spoiled.append(lambda: self._send(SPOILED))
        items = {cases.key_of(item): item for item in session.items}
        while (request := self._connection.recv()) != STOP:
            if isinstance(request, Smoke):
                self._send(target.smoke(request.component, request.device))
            else:
                self._send(self._run(items[request.key], request))
        self._stopped = True
        return True

    def _run(self, item: pytest.Item, planned: PlannedCase) -> Finding:
        item.stash[PLANNED_CASE] = planned
        self._findings.clear()
        # The next item is unknown. Naming the session keeps just its fixtures alive.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=cast(pytest.Item, item.session))
        return worst(self._findings or [Finding(Outcome.ERROR, "The check reported nothing.")])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := findings.finding_in(report):
            self._findings.append(found[1])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        if self._stopped:
            self._send(STOP)


def main(descriptor: int) -> int:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    start: Start = connection.recv()
    with start.stack_file.open("w") as stacks:
        faulthandler.enable(stacks)
        faulthandler.register(DUMP_STACK, stacks)
        folders = [str(CONTRACTS_FOLDER / component) for component in start.components]
        # pytest's progress marks would mix with what the code under test prints.
        quiet = ["-p", "no:terminal", "-p", "no:warnings", "-p", "no:logging"]
        return run_own_pytest([*quiet, *folders], [cases, findings, _Server(connection, start)])


if __name__ == "__main__":
    status = main(int(sys.argv[1]))
    # A thread that the code under test left behind must not keep a finished runner alive.
    os._exit(status)
