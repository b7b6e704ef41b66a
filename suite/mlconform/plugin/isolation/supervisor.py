"""Start a runner, send it work, and speak for it when it hangs or dies."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlconform.adapter import Device
from mlconform.checking.traces import describe_stack
from mlconform.errors import UsageError
from mlconform.loading import IMPORT_SECONDS
from mlconform.outcome import Finding, Outcome
from mlconform.plugin.isolation import reaper
from mlconform.plugin.isolation.messages import (
    ALIVE,
    ALIVE_INTERVAL,
    DUMP_STACK,
    SPOILED,
    STOP,
    Smoke,
    Start,
)
from mlconform.report.plan import PlannedCase, Profile
from mlconform.settings import Settings

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5.0
_MOST_OUTPUT_BYTES = 20_000
_LAST_WORDS_LINES = 10
# A Unix socket's path may have 107 bytes. Our two folders take 31, and multiprocessing's 32 more.
_LONGEST_TEMPORARY_PATH = 40


class _Lost(Exception):
    """The runner gave no answer."""

    def __init__(self, outcome: Outcome, *lines: str) -> None:
        self.finding = Finding(outcome, "\n".join(filter(None, lines)))


class _Runner:
    """One runner process, in a folder that holds its output and its temporary files."""

    def __init__(self, tag: str, folder: Path) -> None:
        self._tag = tag
        self.busy = False
        self.is_spoiled = False
        self.stack_file = folder / "stack"
        self._output_file = folder / "output"
        self._output_taken = 0
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._output_file.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.runner", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                # Ctrl-C goes to the supervisor alone, or it would look like a crash.
                start_new_session=True,
                env=_environment()
                | {tag: "1", "TMPDIR": str(folder), "HYPOTHESIS_STORAGE_DIRECTORY": str(folder)},
            )

    def ask(self, request: object, seconds: float) -> Any:
        self.busy = True
        # A runner that has died shows as such below.
        with contextlib.suppress(OSError):
            self._connection.send(request)
        while (answer := self._receive(seconds)) in (ALIVE, SPOILED):
            self.is_spoiled |= answer == SPOILED
        self.busy = False
        return answer

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds + ALIVE_INTERVAL
        while True:
            # The pid as well as the pipe, which a forked child of the runner may hold open.
            ended = self._process.poll() is not None
            try:
                if self._connection.poll(0 if ended else _POLL_SECONDS):
                    return self._connection.recv()
            except (EOFError, OSError):
                ended = True
            if ended:
                raise self._crash()
            if time.monotonic() > deadline:
                raise self._hang(seconds)

    def _crash(self) -> _Lost:
        try:
            status = self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            how = "closed its connection to the suite"
        else:
            how = f"exited with status {status}" if status >= 0 else f"died of {_name(-status)}"
        last_words = "\n".join(self.take_output().splitlines()[-_LAST_WORDS_LINES:])
        return _Lost(
            Outcome.CRASHED,
            f"The process {how}.",
            self._stack(),
            last_words and f"Its last output:\n{last_words}",
        )

    def _hang(self, seconds: float) -> _Lost:
        self._process.send_signal(DUMP_STACK)
        deadline = time.monotonic() + _GRACE_SECONDS
        stack, earlier = "", ""
        while (not stack or stack != earlier) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            stack, earlier = self._stack(), stack
        advice = "If it is only slow, raise --timeout."
        return _Lost(Outcome.HUNG, f"No answer in {seconds:g} s. {advice}", stack)

    def _stack(self) -> str:
        exists = self.stack_file.exists()
        return describe_stack(self.stack_file.read_text(errors="replace")) if exists else ""

    def take_output(self) -> str:
        """The end of what the runner has printed since the last call."""
        with self._output_file.open("rb") as output:
            end = output.seek(0, os.SEEK_END)
            start = output.seek(max(self._output_taken, end - _MOST_OUTPUT_BYTES))
            self._output_taken = end
            return output.read(end - start).decode(errors="replace")

    def kill(self) -> None:
        # The tag finds children that left the group; the group, those that lost the tag.
        reaper.sweep(self._tag)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()


class Supervisor:
    def __init__(self, settings: Settings, components: Collection[str]) -> None:
        self.profiles: Mapping[str, Profile] = {}
        self._settings = settings
        self._components = components
        self._runner: _Runner | None = None
        # In the variable's name, so that a run inside a run keeps the outer tag too.
        self._tag = f"MLCONFORM_RUN_{uuid.uuid4().hex}"
        self._scratch = _make_scratch()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, self._tag, self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env=_environment(),
        )

    def start(self) -> _Runner:
        """Start a runner and wait until it has imported the target."""
        runner = self._runner = _Runner(self._tag, Path(tempfile.mkdtemp(dir=self._scratch)))
        request = Start(self._settings, self._components, runner.stack_file)
        try:
            answer = runner.ask(request, IMPORT_SECONDS + self._settings.timeout)
        except _Lost as lost:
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
        try:
            runner = self._runner or self.start()
        except UsageError as error:
            return Finding(Outcome.ERROR, str(error)), ""
        try:
            finding = runner.ask(request, self._settings.timeout)
        except _Lost as lost:
            finding, runner.is_spoiled = lost.finding, True
        if runner.is_spoiled:
            self._discard_runner()
        return finding, runner.take_output()

    def close(self) -> None:
        try:
            if self._runner and not self._runner.busy:
                with contextlib.suppress(_Lost):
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


def _environment() -> dict[str, str]:
    """A child finds what this process finds, such as the source roots of a bare checkout."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _name(signal_number: int) -> str:
    try:
        return signal.Signals(signal_number).name
    except ValueError:
        return f"signal {signal_number}"
