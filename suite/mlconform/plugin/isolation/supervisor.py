"""Keep a runner going: start one, send it work, and replace it when it is lost or spoiled."""

import contextlib
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path

from mlconform.adapter import Device
from mlconform.errors import UsageError
from mlconform.loading import IMPORT_SECONDS
from mlconform.outcome import Finding, Outcome
from mlconform.plugin.isolation import reaper
from mlconform.plugin.isolation.environment import environment_of_a_child
from mlconform.plugin.isolation.messages import (
    STOP,
    Smoke,
    Start,
)
from mlconform.plugin.isolation.runner_process import Lost, RunnerProcess
from mlconform.report.plan import PlannedCase, Profile
from mlconform.settings import Settings

# A Unix socket's path may have 107 bytes. Our two folders take 31, and multiprocessing's 32 more.
_LONGEST_TEMPORARY_PATH = 40


class Supervisor:
    def __init__(self, settings: Settings, components: Collection[str]) -> None:
        self.profiles: Mapping[str, Profile] = {}
        self._settings = settings
        self._components = components
        self._runner: RunnerProcess | None = None
        # In the variable's name, so that a run inside a run keeps the outer tag too.
        self._tag = f"MLCONFORM_RUN_{uuid.uuid4().hex}"
        self._scratch = _make_scratch()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, self._tag, self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env=environment_of_a_child(),
        )

    def start(self) -> RunnerProcess:
        """Start a runner and wait until it has imported the target."""
        runner = self._runner = RunnerProcess(self._tag, Path(tempfile.mkdtemp(dir=self._scratch)))
        request = Start(self._settings, self._components, runner.stack_file)
        try:
            answer = runner.ask(request, IMPORT_SECONDS + self._settings.timeout)
        except Lost as lost:
            answer = UsageError(
                f"The target {self._settings.target!r} does not import. Fix this and run again:\n"
                f"{lost.finding.message}"
            )
        if isinstance(answer, UsageError):
            self._discard_runner()
            raise answer
        self.profiles = answer
        runner.take_output()
        return runner

    def smoke(self, component: str, device: Device) -> Finding:
        return self.run(Smoke(component, device))[0]

    def run(self, request: PlannedCase | Smoke) -> tuple[Finding, str]:
        """The finding, and what was printed on the way."""
        if self._runner and self._runner.busy:
            # An outer time limit broke off the last request, whose answer would be taken for this.
            self._discard_runner()
        try:
            runner = self._runner or self.start()
        except UsageError as error:
            return Finding(Outcome.ERROR, str(error)), ""
        try:
            finding = runner.ask(request, self._settings.timeout)
        except Lost as lost:
            finding, runner.is_spoiled = lost.finding, True
        if runner.is_spoiled:
            self._discard_runner()
        return finding, runner.take_output()

    def close(self) -> None:
        try:
            if self._runner and not self._runner.busy:
                with contextlib.suppress(Lost):
                    self._runner.ask(STOP, self._settings.timeout)
        finally:
            self._discard_runner()
            self._reaper.communicate()

    def _discard_runner(self) -> None:
        if self._runner:
            self._runner.kill()
            self._runner = None


def _make_scratch() -> str:
    """Under a long path a DataLoader's workers cannot make their sockets, and it seems hung."""
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMPORARY_PATH:
        with contextlib.suppress(OSError):
            return tempfile.mkdtemp(prefix="mlconform-", dir="/tmp")
    return tempfile.mkdtemp(prefix="mlconform-")
