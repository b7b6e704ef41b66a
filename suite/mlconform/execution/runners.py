"""Start runners for some of a target's adapters, and talk to them."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar, cast

from mlconform.checking import adapter_calls
from mlconform.core.errors import UsageError
from mlconform.core.settings import Settings
from mlconform.execution import fork_server, reaper, runner_tasks
from mlconform.execution.loaded_target import LoadedTarget
from mlconform.execution.loading import AdapterSource
from mlconform.execution.post_mortem import Lost, next_message
from mlconform.execution.process import Ended, Forked, Process, Spawned
from mlconform.execution.runner_tasks import ALIVE_INTERVAL, Activity, Notice, Progress
from mlconform.execution.startup import Ready
from mlconform.execution.subprocesses import usual_hash_seed

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


on_progress: list[Callable[[str, str], None]] = []
"""Told in the user's process what a check notes with `note_progress`."""


class _Workplace:
    """A runner's temporary folder, and the tag that all of its processes inherit."""

    def __init__(self, scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        self.tag = reaper.new_tag()
        self.socket = self.folder.with_suffix(".socket")
        self.variables = {
            self.tag: "1",
            "TMPDIR": str(self.folder),
            "HYPOTHESIS_STORAGE_DIRECTORY": str(self.folder),
        }


class Runner:
    def __init__(
        self, process: Process, leader: Process, place: _Workplace, timeout: float
    ) -> None:
        self.session = leader.pid
        self.is_retired = False
        self.last_heard = time.monotonic()
        self._process = process
        self._leader = leader
        self._place = place
        self._timeout = timeout

    def ask(
        self,
        method: Callable[Concatenate[LoadedTarget, _Arguments], _Value],
        *arguments: _Arguments.args,
        **_: _Arguments.kwargs,
    ) -> _Value:
        """Have it call a method of its `LoadedTarget`.

        Raises:
            Lost: It hung or crashed, and is retired.
        """
        self._process.send((method, arguments))
        answer: object = Notice.ALIVE
        activity = ""
        try:
            while isinstance(answer, Notice | Activity | Progress):
                for listener in on_progress if isinstance(answer, Progress) else ():
                    listener(*cast(Progress, answer))
                activity = answer.text if isinstance(answer, Activity) else activity
                self.is_retired |= answer is Notice.RETIRE
                self.last_heard = time.monotonic()
                answer = next_message(self._process, self._timeout, slack=ALIVE_INTERVAL)
        except Lost as lost:
            self.is_retired = True
            raise Lost(lost.finding.outcome, lost.finding.message, activity) from None
        if isinstance(answer, UsageError):
            raise answer
        return cast(_Value, answer)

    def take_output(self) -> str:
        return self._process.take_output()

    def interrupt(self) -> None:
        """Kill it and all that it started, from any thread. Its leader stays, to reap it."""
        self.is_retired = True
        reaper.sweep(self._place.tag, self.session, spare_leader=self._leader is not self._process)

    def close(self) -> None:
        self.interrupt()
        self._process.close()
        self._leader.close()
        shutil.rmtree(self._place.folder, ignore_errors=True)


class RunnerFactory:
    """Imports the adapters once. It forks runners from that process, if that is safe.

    Raises:
        UsageError: The target does not import.
    """

    def __init__(self, settings: Settings, source: AdapterSource, scratch: Path, tag: str) -> None:
        self._settings = settings
        self._source = source
        self._scratch = scratch
        self._tag = tag
        self._server: Process | None = None
        self._unused: list[Runner] = []
        process, place, ready = self._spawn()
        self.components = ready.components
        self.why_no_fork = "--no-fork is set" if settings.no_fork else ready.why_no_fork
        if self.why_no_fork:
            self._unused.append(self._runner(process, process, place, fork_address=None))
        else:
            self._server, self._address = process, place.socket
            process.begin(fork_server.serve, place.socket)
            self._loaded(process)

    def new_runner(self) -> Runner:
        with contextlib.suppress(IndexError):
            return self._unused.pop()
        if self._server:
            # The code under test, or a lack of memory, may have killed the server.
            with contextlib.suppress(Ended, TimeoutError):
                return self._fork()
        process, place, _ = self._spawn()
        return self._runner(process, process, place, fork_address=None)

    def close(self) -> None:
        for each in filter(None, [*self._unused, self._server]):
            each.close()

    def _spawn(self) -> tuple[Process, _Workplace, Ready]:
        place = _Workplace(self._scratch)
        process = Spawned(
            self._source,
            hash_seed=usual_hash_seed(),
            is_session=True,
            log_folder=self._scratch,
            variables={self._tag: "1", **place.variables},
        )
        return process, place, cast(Ready, self._loaded(process))

    def _loaded(self, process: Process) -> object:
        try:
            answer = next_message(process, adapter_calls.IMPORT_SECONDS + self._settings.timeout)
        except Lost as lost:
            answer = UsageError(
                f"The target {self._source.target!r} does not import. Fix this and run again:\n"
                f"{lost.finding.message}"
            )
        if isinstance(answer, UsageError):
            process.close()
            raise answer
        process.take_output()
        return answer

    def _fork(self) -> Runner:
        place, seconds = _Workplace(self._scratch), adapter_calls.IMPORT_SECONDS
        leader = Forked(self._address, is_session=True, log_folder=self._scratch)
        leader.receive(seconds)
        leader.begin(runner_tasks.lead_session, place.variables, place.socket)
        process = Forked(leader.receive(seconds), log_folder=self._scratch)
        process.receive(seconds)
        return self._runner(process, leader, place, place.socket)

    def _runner(
        self, process: Process, leader: Process, place: _Workplace, fork_address: Path | None
    ) -> Runner:
        process.begin(runner_tasks.answer_requests, self._settings, self._source, fork_address)
        return Runner(process, leader, place, self._settings.timeout)
